"""Cleans the nodes before an uninstall. A stopping pod can't: it may be making way for another."""

import asyncio
import contextlib
from http import HTTPStatus

from dispatcher.model.errors import NotFoundError
from dispatcher.sources.kubernetes.client import JSON_PATCH, Api, ApiError, Json, Resource

_DAEMON_SETS = Resource("apps/v1", "daemonsets")
_CONTAINER = "/spec/template/spec/containers/0"
_CLEAN = (
    'headroom detach && find "$HEADROOM_STATE_DIR" -mindepth 1 -delete && touch /tmp/clean'
    " && { trap exit TERM; sleep infinity & wait; }"
)
_CHANGES = {
    "/spec/updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%"}},
    "/spec/minReadySeconds": 0,
    f"{_CONTAINER}/command": ["sh", "-c", _CLEAN],
    f"{_CONTAINER}/args": [],
    f"{_CONTAINER}/startupProbe": None,
    f"{_CONTAINER}/livenessProbe": None,
    f"{_CONTAINER}/readinessProbe": {
        "exec": {"command": ["test", "-e", "/tmp/clean"]},
        "periodSeconds": 1,
    },
}


async def retire(api: Api, namespace: str, name: str, *, timeout: float) -> int:
    """Have the DaemonSet run `headroom detach` instead. Returns how many nodes did not."""
    path = _DAEMON_SETS.path(namespace, name)
    steps = [{"op": "add", "path": where, "value": value} for where, value in _CHANGES.items()]
    try:
        daemon_set = await api.patch(path, steps, JSON_PATCH)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        raise NotFoundError(
            f"the DaemonSet {name} is gone, so no node was cleaned. Restore it with `helm upgrade`,"
            " or uninstall with --no-hooks"
        ) from None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while _unfinished(daemon_set):
                await asyncio.sleep(1)
                daemon_set = await api.request("GET", path)
    return _unfinished(daemon_set)


def _unfinished(daemon_set: Json) -> int:
    status = daemon_set["status"]
    nodes: int = status["desiredNumberScheduled"]
    if status.get("observedGeneration") != daemon_set["metadata"]["generation"]:
        return max(nodes, 1)
    done: int = min(status.get("updatedNumberScheduled", 0), status["numberReady"])
    return max(nodes - done, 0)
