"""Compiles, pins and attaches the programs, and writes their maps: all that knows BPF."""

from dispatcher.datapath.build import PinDirectory
from dispatcher.datapath.datapath import Datapath
from dispatcher.datapath.removal import detach

__all__ = ["Datapath", "PinDirectory", "detach"]
