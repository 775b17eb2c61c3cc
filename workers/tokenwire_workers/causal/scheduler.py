"""Decides what each step computes. Holds no tensors and knows no Redis."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from tokenwire_workers.backends.interface import Rules
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.causal.pages import PagePool
from tokenwire_workers.causal.recent import RecentPages
from tokenwire_workers.causal.sequence import Sequence

# With no stream to hold up, a step may prefill this many budgets.
IDLE_BUDGETS = 4
# Prompt tokens scored in a step. Each takes a row of logits, which can be a megabyte.
MAX_SCORED = 128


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
        self.recent = RecentPages(self._rules)
        self._on_evict = on_evict

    def schedule(self, sequences: list[Sequence]) -> list[Chunk]:
        """A token for each running sequence, and prompts up to the budget.

        `sequences` come oldest first. Tenants take turns, and so do the owners within one.
        """
        by_owner = _take_turns(sequences, lambda sequence: sequence.owner)
        rounds = _take_turns(list(by_owner), lambda sequence: sequence.tenant)
        sequences, chunks = list(rounds), []
        budget = self._budget * IDLE_BUDGETS
        if streams := sum(sequence.decoding for sequence in sequences):
            # They count, or a GPU would pad each full step to the next size. Prompts keep half.
            budget = self._budget - min(streams, self._budget // 2)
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
                chunk = self._chunk(sequence, 1)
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
                end = self.recent.chunk_end(sequence, sequence.computed + max_tokens)
                if not (chunk := self._chunk(sequence, end - sequence.computed)).tokens:
                    continue
                budget -= len(chunk.tokens)
            else:
                continue
            recent = len(self.recent.missing(sequence, chunk.end))
            if self._grow(sequence, sequences[index + 1 :], recent):
                self.recent.allocate(sequence, chunk.end)
                chunks.append(chunk)
            else:
                admitting = False
        return chunks

    def advance(self, sequence: Sequence, chunk: Chunk) -> None:
        sequence.computed = chunk.end
        if self._rules.shares_pages:
            for index in range(chunk.start // PAGE, chunk.end // PAGE):
                self.pages.cache(sequence.pages[index], sequence.block_hash(index))
        self.recent.advance(sequence, chunk)

    def extend(self, sequence: Sequence, chunk: Chunk, proposals: list[int]) -> Chunk:
        """A decoding chunk with as many of `proposals` after it as fit. They preempt nobody."""
        end = (len(sequence.pages) + self.pages.free) * PAGE
        if self._rules.window and not self.recent.pool.free:
            end = min(end, math.ceil(chunk.end / PAGE) * PAGE)
        if self._rules.rope_switch and not sequence.long:
            end = min(end, self._rules.rope_switch)
        if not (proposals := proposals[: end - chunk.end]):
            return chunk
        longer = replace(chunk, tokens=chunk.tokens + proposals, num_logits=1 + len(proposals))
        while len(sequence.pages) * PAGE < longer.end:
            sequence.pages.append(self.pages.allocate())  # the chunk has this very list
        self.recent.allocate(sequence, longer.end)
        return longer

    def advance_over_proposal(self, sequence: Sequence) -> None:
        """Its last token was proposed, and so is in the cache already."""
        self.advance(sequence, self._chunk(sequence, 1))

    def evict(self, sequence: Sequence) -> None:
        """Free its pages. If it is scheduled again, it starts from what is still cached."""
        self.pages.release(sequence.pages)
        self.recent.release(sequence)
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
        rest = (len(sequence.tokens), sequence.images, sequence.recent)
        return Chunk(sequence, tokens, start, sequence.pages, num_logits, *rest)

    def _admit(self, sequence: Sequence, rounds: dict[Sequence, int]) -> bool:
        if self._rules.shares_pages and not sequence.scoring:
            # The last token is always computed, for its logits.
            for index in range((len(sequence.tokens) - 1) // PAGE):
                if sequence.block_hash(index) not in self.pages:
                    break
                sequence.pages.append(self.pages.reuse(sequence.block_hash(index)))
            usable = self.recent.resume(sequence)
            self.pages.release(sequence.pages[usable:])
            del sequence.pages[usable:]
        sequence.computed = len(sequence.pages) * PAGE
        later = [each for each in rounds if each.pages and rounds[each] > rounds[sequence]]
        recent = self.recent.needed_to_start(sequence)
        admitted = self._grow(
            sequence, later if self._fits(sequence, recent, later) else [], recent
        )
        if admitted and sequence.reused is None:  # later on, it would find its own pages
            sequence.reused = sequence.computed
        return admitted

    def _fits(self, sequence: Sequence, recent: int, without: list[Sequence]) -> bool:
        """Whether there are pages for all its tokens, and `recent` more of the second pool."""
        missing = math.ceil(len(sequence.tokens) / PAGE) - len(sequence.pages)
        if not self.pages.has_room(missing, (each.pages for each in without)):
            return False
        return self.recent.pool.has_room(recent, (each.recent.values() for each in without))

    def _grow(self, sequence: Sequence, later: list[Sequence], recent: int) -> bool:
        """When pages run out the last in turn is preempted, to be computed again later."""
        while not self._fits(sequence, recent, without=[]):
            self.evict(preempted := later.pop() if later else sequence)
            if preempted is sequence:
                return False
        while len(sequence.pages) * PAGE < len(sequence.tokens):
            sequence.pages.append(self.pages.allocate())  # its chunk has this very list
        return True
