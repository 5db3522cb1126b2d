"""Writes status: only what differs, only over the version that we saw, and with an Event."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from dispatcher.model.text import printable
from dispatcher.sources.kubernetes.client import Api, ApiError, Json, Resource

_EVENTS = Resource("v1", "events")
_MAX_MESSAGE = 1024

log = logging.getLogger(__name__)


class Finding(NamedTuple):
    """A condition, less its times."""

    type: str
    holds: bool
    reason: str
    message: str
    announce: bool = True


async def write_status(
    api: Api,
    resource: Resource,
    raw: Json,
    findings: Sequence[Finding],
    fields: Json | None = None,
    *,
    owns: Callable[[str], bool] = lambda _: True,
) -> None:
    """Set `fields`, and replace the conditions whose type we own. `raw` takes the new state."""
    meta, status = raw["metadata"], raw.get("status") or {}
    former = {each["type"]: each for each in status.get("conditions") or ()}
    ours = [_condition(each, former.get(each.type, {}), meta) for each in findings]
    conditions = {name: each for name, each in former.items() if not owns(name)}
    conditions |= {each["type"]: each for each in ours}
    fields = fields or {}
    if conditions == former and all((status.get(k) or None) == (fields[k] or None) for k in fields):
        return
    patch = {
        "metadata": {"resourceVersion": meta["resourceVersion"]},
        "status": fields | {"conditions": list(conditions.values())},
    }
    path = resource.path(meta.get("namespace", ""), meta["name"], "status")
    reply = await api.patch(path, patch)
    meta["resourceVersion"], raw["status"] = reply["metadata"]["resourceVersion"], reply["status"]
    for finding, condition in zip(findings, ours, strict=True):
        if finding.announce and former.get(finding.type, {}).get("message") != condition["message"]:
            await _announce(api, reply, condition)


def _condition(finding: Finding, former: Json, meta: Json) -> Json:
    same = former.get("status") == str(finding.holds)
    condition = {
        "type": finding.type,
        "status": str(finding.holds),
        "reason": finding.reason,
        "message": printable(finding.message)[:_MAX_MESSAGE],
        "lastTransitionTime": former["lastTransitionTime"] if same else _now(),
    }
    return condition | ({"observedGeneration": meta["generation"]} if "generation" in meta else {})


async def _announce(api: Api, subject: Json, condition: Json) -> None:
    meta, message = subject["metadata"], condition["message"]
    log.info("%s %s: %s: %s", subject["kind"], meta["name"], condition["reason"], message)
    about = {key: meta[key] for key in ("name", "namespace", "uid") if key in meta}
    event = {
        "metadata": {"generateName": f"{meta['name'][:57].rstrip('.')}-"},
        "involvedObject": about | {"apiVersion": subject["apiVersion"], "kind": subject["kind"]},
        "type": "Normal" if condition["status"] == "True" else "Warning",
        "reason": condition["reason"],
        "message": message,
        "source": {"component": "headroom"},
        "firstTimestamp": _now(),
        "lastTimestamp": _now(),
        "count": 1,
    }
    with contextlib.suppress(ApiError):  # The condition is the record.
        await api.request("POST", _EVENTS.path(meta.get("namespace", "default")), event)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
