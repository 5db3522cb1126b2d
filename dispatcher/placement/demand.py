"""A Service's demand and headroom in its own pool: for other sites, and for autoscalers."""

from dispatcher.model.sites import PoolHeadroom
from dispatcher.model.status import BackendState, BackendStatus, ServiceStatus


def pool_headroom(service: ServiceStatus) -> PoolHeadroom:
    sites = {each.name for each in service.spec.backends if each.site}
    own = [each for each in service.backends if each.name not in sites]
    serving = [each for each in own if each.state in (BackendState.READY, BackendState.FULL)]
    rooms = [(each, _room(each, service.spec.policy.max_sessions)) for each in serving]
    known = [(each.sessions, room) for each, room in rooms if room is not None]
    sessions = sum(each.sessions for each in own)

    # Less than one is a backend's part of what it shares with others: a GPU, or a group's bound.
    room = round(sum(room if room < 1 else int(room) for _, room in known))
    fills = [(held, held / (held + room)) for held, room in known if held]
    demand = sum(fill for _, fill in fills)
    # The sessions of a backend that is leaving, or unmeasured, would fill as much as the others.
    if measured := sum(held for held, _ in fills):
        demand *= sessions / measured
    return PoolHeadroom(
        room=None if not room and len(known) < len(rooms) else room,
        sessions=sessions,
        demand=round(demand, 3) if measured or not sessions else None,
    )


def _room(backend: BackendStatus, cap: int | None) -> float | None:
    if backend.state is BackendState.FULL:
        return 0
    left = None if cap is None else max(cap - backend.sessions, 0)
    return min((each for each in (backend.room, left) if each is not None), default=None)
