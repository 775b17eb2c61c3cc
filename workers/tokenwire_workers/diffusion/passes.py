"""A generation's `nfe`: the number of forward passes that it has had."""

from tokenwire_workers.engine.generation import Generation


def passes_of(generation: Generation) -> int:
    return generation.counters.get("nfe", 0)


def count_pass(generation: Generation) -> None:
    generation.counters["nfe"] = passes_of(generation) + 1


def rewind_passes(generation: Generation) -> None:
    """Go back to the last token. The passes of an unfinished block are made again."""
    logged = generation.last_token.get("nfe")
    generation.counters = {"nfe": logged} if logged else {}
