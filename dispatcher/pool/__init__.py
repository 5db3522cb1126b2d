"""Peers: shared load, flows and overrides, and who answers for each VIP."""

from dispatcher.pool.node import PoolNode

__all__ = ["PoolNode"]
