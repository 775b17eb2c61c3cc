"""Decides what each step computes. Holds no tensors and knows no Redis."""

import hashlib
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tokenwire_workers.backends.interface import Rules
from tokenwire_workers.batch import PAGE, Chunk, PlacedImage
from tokenwire_workers.causal.pages import PagePool

# With no stream to hold up, a step may prefill this many budgets.
_IDLE_BUDGETS = 4
# Prompt tokens scored in a step. Each takes a row of logits, which can be a megabyte.
MAX_SCORED = 128


@dataclass(eq=False)
class Sequence:
    """A generation's tokens, and how far the KV cache has got with them."""

    tokens: list[int]
    tenant: str = ""  # prefixes are shared within a tenant only
    owner: str = ""  # the tenant itself, or one of its end users
    scoring: bool = False  # needs logits at every position, so it can reuse nothing
    images: tuple[PlacedImage, ...] = ()
    computed: int = 0  # tokens whose keys and values are in the cache
    reused: int | None = None  # how many of them were there when it was first admitted
    long: bool = False  # it is past the back end's `rope_switch`
    pages: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)

    @property
    def decoding(self) -> bool:
        return 0 < self.computed == len(self.tokens) - 1

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def images_ahead(self) -> list[PlacedImage]:
        return [image for image in self.images if image.end > self.computed]

    def chunk_end(self, wanted: int) -> int:
        """Before an image that has yet to be encoded, and not inside one that can't be cut."""
        for image in self.images_ahead:
            if image.start < wanted and image.features is None:
                return max(image.start, self.computed)
            if image.start < wanted < image.end and image.tokens.both_ways:
                return image.end
        return wanted

    def block_hash(self, index: int) -> bytes:
        for page in range(len(self.block_hashes), index + 1):
            before = self.block_hashes[-1] if page else bytes([self.long]) + self.tenant.encode()
            tokens = array("q", self.tokens[page * PAGE : (page + 1) * PAGE])
            digest = hashlib.sha256(before + tokens.tobytes())
            for image in self.images:  # all have the same placeholders
                if image.start // PAGE == page:
                    digest.update(f"{image.start}:{image.digest}".encode())
            self.block_hashes.append(digest.digest())
        return self.block_hashes[index]


def _take_turns(sequences: list[Sequence], group: Callable[[Sequence], str]) -> dict[Sequence, int]:
    """Each group's first, then each one's second, and so on. The values count the rounds."""
    counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    rounds = {sequence: next(counters[group(sequence)]) for sequence in sequences}
    return dict(sorted(rounds.items(), key=lambda item: item[1]))


def _choose_second_prompt(sequences: list[Sequence]) -> Sequence | None:
    """The one to compute beside the first: the shortest of another tenant, or else owner."""
    prompts = [sequence for sequence in sequences if sequence.uncomputed and not sequence.decoding]
    return min(
        (sequence for sequence in prompts if sequence.owner != prompts[0].owner),
        key=lambda sequence: (sequence.tenant == prompts[0].tenant, sequence.uncomputed),
        default=None,
    )


class Scheduler:
    """Continuous batching with chunked prefill, prefix caching and preemption."""

    def __init__(
        self,
        pages: int,
        prefill_budget: int,
        rules: Rules | None = None,
        on_evict: Callable[[Sequence], None] = lambda sequence: None,
    ) -> None:
        self.pages = PagePool(pages)
        self._budget = prefill_budget
        self._rules = rules or Rules()
        self._on_evict = on_evict

    def schedule(self, sequences: list[Sequence]) -> list[Chunk]:
        """A token for each running sequence, and prompts up to the budget.

        `sequences` come oldest first. Tenants take turns, and so do the owners within one.
        """
        by_owner = _take_turns(sequences, lambda sequence: sequence.owner)
        rounds = _take_turns(list(by_owner), lambda sequence: sequence.tenant)
        sequences, chunks = list(rounds), []
        budget = self._budget * (1 if any(s.decoding for s in sequences) else _IDLE_BUDGETS)
        # Or one long prompt would hold up everybody's first token.
        second = _choose_second_prompt(sequences)
        set_aside = min(budget // 2, second.uncomputed) if second else 0
        budget -= set_aside
        admitting, scores_left = True, MAX_SCORED
        for index, sequence in enumerate(sequences):
            self._switch_rope(sequence)
            if sequence is second:
                budget += set_aside
            if not sequence.uncomputed:  # it has its logits, and waits for its mask
                continue
            if sequence.decoding:
                if self._grow(sequence, sequences[index + 1 :]):
                    chunks.append(self._chunk(sequence, 1))
                else:
                    admitting = False
            elif budget > 0 and (scores_left > 0 or not sequence.scoring):
                if not sequence.pages:
                    # Nobody passes one that waits for pages, or it might wait for ever.
                    admitting = admitting and self._admit(sequence, rounds)
                    if not admitting:
                        continue
                max_tokens = budget if self._rules.takes_chunks else len(sequence.tokens)
                if sequence.scoring:
                    max_tokens = min(budget, scores_left)
                    scores_left -= min(max_tokens, sequence.uncomputed)
                if (chunk := self._chunk(sequence, max_tokens)).tokens:
                    chunks.append(chunk)
                    budget -= len(chunk.tokens)
        return chunks

    def advance(self, sequence: Sequence, chunk: Chunk) -> None:
        sequence.computed = chunk.end
        if self._rules.shares_pages:
            for index in range(chunk.start // PAGE, chunk.end // PAGE):
                self.pages.cache(sequence.pages[index], sequence.block_hash(index))

    def extend(self, sequence: Sequence, chunk: Chunk, proposals: list[int]) -> Chunk:
        """A decoding chunk with as many of `proposals` after it as fit. They preempt nobody."""
        end = (len(sequence.pages) + self.pages.free) * PAGE
        if self._rules.rope_switch and not sequence.long:
            end = min(end, self._rules.rope_switch)
        if not (proposals := proposals[: end - chunk.end]):
            return chunk
        longer = replace(chunk, tokens=chunk.tokens + proposals, num_logits=1 + len(proposals))
        while len(sequence.pages) * PAGE < longer.end:
            sequence.pages.append(self.pages.allocate())  # the chunk has this very list
        return longer

    def advance_over_proposal(self, sequence: Sequence) -> None:
        """Its last token was proposed, and so is in the cache already."""
        self.advance(sequence, self._chunk(sequence, 1))

    def evict(self, sequence: Sequence) -> None:
        """Free its pages. If it is scheduled again, it starts from what is still cached."""
        self.pages.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
        self._on_evict(sequence)

    def _switch_rope(self, sequence: Sequence) -> None:
        switch = self._rules.rope_switch
        if switch and not sequence.long and len(sequence.tokens) > switch:
            self.evict(sequence)
            sequence.long, sequence.block_hashes = True, []

    def _chunk(self, sequence: Sequence, max_tokens: int) -> Chunk:
        start = sequence.computed
        tokens = sequence.tokens[start : sequence.chunk_end(start + max_tokens)]
        reaches_end = start + len(tokens) == len(sequence.tokens)
        num_logits = len(tokens) if sequence.scoring else int(reaches_end)
        length = len(sequence.tokens)
        return Chunk(sequence, tokens, start, sequence.pages, num_logits, length, sequence.images)

    def _missing_pages(self, sequence: Sequence) -> int:
        return math.ceil(len(sequence.tokens) / PAGE) - len(sequence.pages)

    def _allocate(self, sequence: Sequence) -> bool:
        missing = self._missing_pages(sequence)
        if missing > self.pages.free:
            self.evict(sequence)
            return False
        sequence.pages += [self.pages.allocate() for _ in range(missing)]
        return True

    def _admit(self, sequence: Sequence, rounds: dict[Sequence, int]) -> bool:
        if self._rules.shares_pages and not sequence.scoring:
            # The last token is always computed, for its logits.
            for index in range((len(sequence.tokens) - 1) // PAGE):
                if (page := self.pages.reuse(sequence.block_hash(index))) is None:
                    break
                sequence.pages.append(page)
        sequence.computed = len(sequence.pages) * PAGE
        later = [each for each in rounds if each.pages and rounds[each] > rounds[sequence]]
        admitted = self._grow(sequence, later if self._fits_without(sequence, later) else [])
        if admitted and sequence.reused is None:  # later on, it would find its own pages
            sequence.reused = sequence.computed
        return admitted

    def _fits_without(self, sequence: Sequence, others: list[Sequence]) -> bool:
        short = self._missing_pages(sequence) - self.pages.free
        return short <= 0 or short <= self.pages.count_freed([each.pages for each in others])

    def _grow(self, sequence: Sequence, later: list[Sequence]) -> bool:
        """When pages run out the last in turn is preempted, to be computed again later."""
        while later and self._missing_pages(sequence) > self.pages.free:
            self.evict(later.pop())
        return self._allocate(sequence)
