"""Reads how busy each backend is. Each kind of source is a `Meter`; `LoadMonitor` runs them."""

from dispatcher.load.host import Host
from dispatcher.load.monitor import LoadMonitor

__all__ = ["Host", "LoadMonitor"]
