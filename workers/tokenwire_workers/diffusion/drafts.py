"""Shows a block while it still has holes."""

from tokenwire_workers.diffusion.passes import passes_of
from tokenwire_workers.engine.generation import Generation


def show_draft(generation: Generation, tokens: list[int | None], mask_id: int) -> None:
    """`tokens` follow the final ones, with None for a hole."""
    generation.outbox.emit_unlogged(
        "draft",
        text=generation.text.preview(tokens),
        token_ids=[mask_id if token is None else token for token in tokens],
        token_offset=len(generation.token_ids),
        nfe=passes_of(generation),
    )
