import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenwire_workers.batch import PAGE
from tokenwire_workers.causal.scheduler import Scheduler
from tokenwire_workers.causal.sequence import Sequence


def step(scheduler, sequences):
    chunks = scheduler.schedule(sequences)
    for chunk in chunks:
        scheduler.advance(chunk.key, chunk)
        if chunk.end == len(chunk.key.tokens):
            chunk.key.tokens.append(0)
    return chunks


def evict_finished(scheduler, targets):
    for sequence in [s for s in targets if len(s.tokens) == targets[s]]:
        scheduler.evict(sequence)
        del targets[sequence]


def test_a_long_prompt_is_cut_up_around_a_running_stream():
    scheduler = Scheduler(100, prefill_budget=10)
    running, arriving = Sequence([1]), Sequence([2] * 25)
    step(scheduler, [running])
    steps = [step(scheduler, [running, arriving]) for _ in range(4)]
    assert [[(len(chunk.tokens), chunk.num_logits) for chunk in chunks] for chunks in steps] == [
        [(1, 1), (9, 0)],
        [(1, 1), (9, 0)],
        [(1, 1), (7, 1)],
        [(1, 1), (1, 1)],
    ]


def test_however_many_streams_run_prompts_keep_half_of_the_budget():
    scheduler, running = Scheduler(100, prefill_budget=10), [Sequence([1]) for _ in range(20)]
    step(scheduler, running)
    assert len(step(scheduler, [*running, Sequence([2] * 25)])[-1].tokens) == 5


def test_a_prefix_is_reused_within_its_tenant_only_and_never_for_scores():
    scheduler, prompt = Scheduler(100, 1000), list(range(3 * PAGE))
    step(scheduler, [Sequence(prompt.copy(), "a")])
    followers = [
        Sequence([*prompt, 7], "a"),
        Sequence(prompt.copy(), "a"),
        Sequence([9, *prompt[1:]], "a"),
        Sequence(prompt.copy(), "b"),
        Sequence(prompt.copy(), "a", scoring=True),
    ]
    starts = {chunk.key: chunk.start for chunk in step(scheduler, followers)}
    assert [starts[follower] for follower in followers] == [3 * PAGE, 2 * PAGE, 0, 0, 0]


def of(owner, length, token=1):
    return Sequence([token] * length, tenant=owner[0], owner=owner)


@pytest.mark.parametrize("other", ["b", "a:ann"])
def test_a_short_prompt_does_not_wait_for_another_owners_long_ones(other):
    scheduler, flood, short = Scheduler(100, 10), [of("a", 500), of("a", 400)], of(other, 8)
    chunks = step(scheduler, [*flood, short])
    assert [(c.key, len(c.tokens), c.num_logits) for c in chunks] == [
        (flood[0], 32, 0),
        (short, 8, 1),
    ]


def test_another_key_shares_the_budget_before_the_floods_own_users():
    flood, other = [of(f"a:{user}", 500 - user) for user in range(5)], of("b", 900)
    chunks = step(Scheduler(200, 10), [*flood, other])
    assert [(chunk.key, len(chunk.tokens)) for chunk in chunks] == [(flood[0], 20), (other, 20)]


@pytest.mark.parametrize(("owner", "pages", "served"), [("b", 2, 1), ("b", 7, 0), ("a", 2, 0)])
def test_a_flood_gives_up_pages_only_to_another_owner_who_then_fits(owner, pages, served):
    scheduler, flood = Scheduler(9, 1000), [of("a", 3 * PAGE - 9, token) for token in range(5)]
    step(scheduler, flood)
    late = of(owner, pages * PAGE - 9, token=9)
    for _ in range(3):
        running = [chunk.key for chunk in step(scheduler, [*flood, late])]
        assert running == ([flood[0], late, flood[1]] if served else flood[:3])


def test_pages_that_others_share_are_not_counted_as_room():
    scheduler, flood = Scheduler(8, 1000), [of("a", 3 * PAGE + 1)]
    step(scheduler, flood)
    flood += [of("a", 3 * PAGE + 1) for _ in range(3)]
    step(scheduler, flood)
    assert [chunk.key for chunk in step(scheduler, [*flood, of("b", 5 * PAGE)])] == flood


OWNERS = st.sampled_from(["a", "a:ann", "b"])


@given(
    st.lists(
        st.tuples(OWNERS, st.integers(0, 1), st.integers(1, 100), st.integers(1, 60)), max_size=8
    ),
    st.integers(5, 12),
    st.integers(1, 80),
)
def test_under_any_pressure_all_finish_and_read_only_their_own_tokens(requests, pages, budget):
    scheduler, cache = Scheduler(pages, budget), {}
    targets = {of(owner, length, token): length + more for owner, token, length, more in requests}
    for _ in range(5000):
        for chunk in scheduler.schedule(list(targets)):
            tokens = chunk.key.tokens
            for position in range(chunk.end):
                slot = (chunk.pages[position // PAGE], position % PAGE)
                if position >= chunk.start:
                    cache[slot] = hash(tuple(tokens[: position + 1]))
                elif position % 8 == 0 or position == chunk.start - 1:
                    assert cache[slot] == hash(tuple(tokens[: position + 1]))
            scheduler.advance(chunk.key, chunk)
            if chunk.num_logits:
                tokens.append(len(tokens) % 3)
        evict_finished(scheduler, targets)
        if not targets:
            break
    assert not targets
    assert scheduler.pages.free == pages
