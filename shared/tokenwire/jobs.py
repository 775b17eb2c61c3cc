"""The kinds of job that a worker can be asked to do. A new kind is added here."""

from typing import Literal

# A model has a *lane*, which is a queue and slots, for the job of its own kind.
Kind = Literal["generate", "embed", "rerank"]
# One that generates has a further lane for each of these, which never waits behind a generation.
SideJob = Literal["count"]
SIDE_SLOTS: dict[SideJob, int] = {"count": 2}
Job = Literal[Kind, SideJob]


def lane_of(name: str, job: str) -> str:
    """A model's lane for a kind of job, or a worker's id in that lane."""
    return f"{name}\n{job}" if job in SIDE_SLOTS else name
