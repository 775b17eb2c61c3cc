"""The second pool, of windows or of recurrent states, with no model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.workers.causal.test_scheduler import OWNERS, evict_finished, of, step
from tokenwire_workers.backends.interface import Rules
from tokenwire_workers.batch import PAGE
from tokenwire_workers.causal.scheduler import Scheduler
from tokenwire_workers.causal.sequence import Sequence

KINDS = pytest.mark.parametrize("window", [0, 40], ids=["states", "windows"])


def scheduler_of(window, recent_pages=12, pages=400, budget=100):
    return Scheduler(pages, budget, Rules(recent_pages=recent_pages, window=window))


def reused(scheduler, prompt, reply=1, tenant=""):
    sequence = Sequence(prompt.copy(), tenant)
    while len(sequence.tokens) < len(prompt) + reply:
        step(scheduler, [sequence])
    scheduler.evict(sequence)
    return sequence.reused


@KINDS
@pytest.mark.parametrize("length", range(10 * PAGE - 1, 10 * PAGE + 10))
def test_a_next_turn_that_rewrites_the_prompts_end_goes_on_from_before_it(window, length):
    scheduler, prompt = scheduler_of(window), list(range(1, length + 1))
    reused(scheduler, prompt, reply=20 * PAGE)  # which goes through more pages than the pool has
    assert reused(scheduler, prompt[:-5] + [7] * 50) >= 9 * PAGE


@KINDS
def test_a_next_turn_that_repeats_the_reply_goes_on_from_its_end_within_the_tenant(window):
    scheduler, prompt = scheduler_of(window, 24), list(range(1, 100))
    reused(scheduler, prompt, reply=20 * PAGE)
    second = prompt + [0] * 20 * PAGE + [7] * 9
    assert reused(scheduler, second) == 23 * PAGE
    assert reused(scheduler, second, tenant="another") == 0


@KINDS
def test_a_system_message_is_reused_once_two_prompts_have_shared_it(window):
    scheduler, system = scheduler_of(window, 24), list(range(1, 10 * PAGE + 9))
    found = [reused(scheduler, system + [user] * 30 * PAGE) for user in range(4)]
    assert found[2:] == [10 * PAGE] * 2


def test_with_windows_another_question_about_a_document_is_reused_at_once():
    scheduler, document = scheduler_of(window=128, recent_pages=24), list(range(1, 100 * PAGE + 9))
    reused(scheduler, document + [1] * 120)
    assert reused(scheduler, document + [2] * 120) == 100 * PAGE


@KINDS
def test_a_flood_gives_up_its_recent_pages_to_another_owner(window):
    scheduler, flood = scheduler_of(window), [of("a", 3 * PAGE, token) for token in range(9)]
    for _ in range(20):
        step(scheduler, flood)
    late = of("b", 3 * PAGE, token=10)
    assert late in [chunk.key for chunk in step(scheduler, [*flood, late])]


@KINDS
@given(
    st.lists(
        st.tuples(OWNERS, st.integers(0, 1), st.integers(1, 200), st.integers(1, 70)), max_size=6
    ),
    st.integers(9, 30),
    st.integers(3, 9),
    st.integers(8, 80),
    st.integers(0, 15),
)
def test_under_any_pressure_all_finish_and_find_their_own_window_or_state(
    window, requests, pages, recent_pages, budget, proposals
):
    if window:  # a chunk may cross into a new page before the window has left its oldest
        recent_pages += 1
    scheduler, cache = scheduler_of(window, recent_pages, pages, budget), {}
    targets = {of(owner, length, token): length + more for owner, token, length, more in requests}

    def slot(chunk, position):
        return chunk.recent[position // PAGE], position % PAGE if window else 0

    for _ in range(5000):
        for chunk in (chunks := scheduler.schedule(list(targets))):
            sequence, longer = chunk.key, chunk
            if window and sequence.decoding:
                longer = scheduler.extend(sequence, chunk, [9] * proposals)
            tokens = (sequence.tenant, *sequence.tokens[: chunk.start], *longer.tokens)
            for position in range(max(0, chunk.start - (window or 2) + 1), chunk.start):
                assert cache[slot(chunk, position)] == hash(tokens[: position + 2])
            for position in range(chunk.start if window else chunk.end - 1, longer.end):
                cache[slot(chunk, position)] = hash(tokens[: position + 2])
        for chunk in chunks:
            scheduler.advance(chunk.key, chunk)
            if chunk.num_logits:
                chunk.key.tokens.append(chunk.key.tokens[0])
        evict_finished(scheduler, targets)
        if not targets:
            break
    assert not targets
    assert (scheduler.pages.free, scheduler.recent.pool.free) == (pages, recent_pages)
