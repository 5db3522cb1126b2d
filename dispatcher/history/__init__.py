"""Where each session went, why, and how it ended."""

from dispatcher.history.recorder import History
from dispatcher.history.search import Search

__all__ = ["History", "Search"]
