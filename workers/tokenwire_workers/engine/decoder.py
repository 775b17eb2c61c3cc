"""What the engine asks of a way to make tokens."""

from typing import Protocol

from tokenwire.request import Request
from tokenwire_workers.engine.generation import Generation


class Decoder(Protocol):
    """Continues generations. It keeps no state that it can't rebuild from a `Generation`.

    `check` and `restore_counters` run on a task's thread, `step` and `forget` on the engine's.
    """

    name: str
    tokens_computed: int
    proposals_run: int  # tokens that it guessed and computed ahead
    proposals_accepted: int
    in_step: list[Generation]  # those that the last step computed for

    @property
    def available(self) -> bool:
        """False while it can't decode, through no fault of this process."""

    @property
    def page_use(self) -> tuple[int, int]:
        """Pages of the KV cache in use, and in all."""

    def check(self, request: Request) -> None:
        """Raise a `TokenwireError` that names an option which it can't honour."""

    def restore_counters(self, generation: Generation) -> None:
        """Set the generation's `counters` to what they were at its last token."""

    def step(self, generations: list[Generation]) -> None:
        """One forward pass for some or all of `generations`, which it gives their new tokens."""

    def forget(self, generation: Generation) -> None:
        """Free what it holds for a generation."""
