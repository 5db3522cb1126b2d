"""`headroom demo`: the same sessions go to two equal sites, one behind Headroom."""

from dispatcher.lab.demo.show import show

__all__ = ["show"]
