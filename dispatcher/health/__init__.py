"""Which backends are up: by probing them, and by watching how they answer real clients."""

from dispatcher.health.monitor import HealthMonitor

__all__ = ["HealthMonitor"]
