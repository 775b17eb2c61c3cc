from hypothesis import given
from hypothesis import strategies as st

from tokenwire_workers.batch import PAGE
from tokenwire_workers.causal.scheduler import Scheduler, Sequence


def step(scheduler, sequences):
    chunks = scheduler.schedule(sequences)
    for chunk in chunks:
        scheduler.advance(chunk.key, chunk)
        if chunk.end == len(chunk.key.tokens):
            chunk.key.tokens.append(0)
    return chunks


def test_a_long_prompt_is_cut_up_around_a_running_stream():
    scheduler = Scheduler(100, prefill_budget=10)
    running, arriving = Sequence([1]), Sequence([2] * 25)
    step(scheduler, [running])
    steps = [step(scheduler, [running, arriving]) for _ in range(4)]
    assert [[(len(chunk.tokens), chunk.num_logits) for chunk in chunks] for chunks in steps] == [
        [(1, 1), (10, 0)],
        [(1, 1), (10, 0)],
        [(1, 1), (5, 1)],
        [(1, 1), (1, 1)],
    ]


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
    assert [chunk.start for chunk in step(scheduler, followers)] == [3 * PAGE, 2 * PAGE, 0, 0, 0]


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 100), st.integers(1, 60)), max_size=8),
    st.integers(5, 12),
    st.integers(1, 80),
)
def test_under_any_pressure_all_finish_and_read_only_their_own_tokens(requests, pages, budget):
    scheduler, cache = Scheduler(pages, budget), {}
    targets = {Sequence([token] * length): length + more for token, length, more in requests}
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
        for sequence in [s for s in targets if len(s.tokens) == targets[s]]:
            scheduler.evict(sequence)
            del targets[sequence]
        if not targets:
            break
    assert not targets
    assert scheduler.pages.free == pages
