"""What to serve: one module for each place that Services come from."""

from collections.abc import Callable
from typing import Protocol

from dispatcher.model.config import Desired


class Source(Protocol):
    name: str

    async def follow(self, publish: Callable[[Desired], None]) -> None:
        """Publish the whole Desired after each change, until cancelled.

        Raises HeadroomError if there is nothing good to start from. Later faults go in
        `Desired.problems`, beside the last good state.
        """
