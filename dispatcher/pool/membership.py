"""Whether this node is who its settings say."""

import psutil

from dispatcher.model.config import NodeSettings
from dispatcher.model.errors import InvalidError


def require_own_name(settings: NodeSettings) -> None:
    """Under another name, the node would join as a stranger and take its own entry for a peer."""
    if not settings.pool or any(peer.name == settings.node for peer in settings.pool.peers):
        return
    own = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    for peer in settings.pool.peers:
        if str(peer.address) in own:
            raise InvalidError(
                f"this node is named {settings.node}, but pool.peers gives its address,"
                f" {peer.address}, to {peer.name}: set `node: {peer.name}`"
            )
