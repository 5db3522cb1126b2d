"""Loads and rules in, room and tables out. No I/O and no clock."""

from dispatcher.placement.placer import Placer

__all__ = ["Placer"]
