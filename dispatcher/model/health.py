"""How backends are checked, and what the checks found."""

from dispatcher.model.base import Choice, Model


class CheckType(Choice):
    TCP = "TCP"
    HTTP = "HTTP"
    HTTPS = "HTTPS"
    GRPC = "GRPC"
    UDP = "UDP"
    NONE = "None"


class HealthCheck(Model):
    type: CheckType | None = None
    """By default TCP, where the Service has a TCP port. `None` turns passive checks off too."""


class Fencing(Model):
    """What the node does about a backend that stays down."""
