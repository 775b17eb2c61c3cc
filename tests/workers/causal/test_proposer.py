"""What is guessed, and how far it is trusted."""

from tokenwire_workers.causal.proposer import Proposer


def guessed(tokens, forced=()):
    return [token for token, _ in Proposer().guess(tokens, list(forced))]


def test_the_longest_match_wins_and_then_the_latest():
    assert guessed([1, 2, 3, 70, 9, 2, 3, 80, 1, 2, 3])[0] == 70
    assert guessed([2, 3, 70, 2, 3, 80, 81, 2, 3])[:6] == [80, 81, 2, 3, 80, 81]
    assert guessed([1, 2, 3, 4, 2])[0] == 3
    assert guessed([1, 2, 3]) == guessed([1]) == []


def test_any_id_of_a_large_vocabulary_can_be_matched():
    assert guessed([0xD83D, 0xDE00, 262_143, 0, 0xD83D, 0xDE00])[:2] == [262_143, 0]


def test_what_a_grammar_forces_comes_before_the_context():
    assert guessed([1, 2, 3, 1, 2], forced=[8, 9]) == [8, 9]


def test_it_backs_off_after_wrong_guesses_and_comes_back_after_right_ones():
    proposer, tokens = Proposer(), [1, 2, 3, 1, 2]
    first = proposer.guess(tokens, [])[0][1]
    for novel in range(5, 30):
        tokens += [novel, 1, 2]
        wary = proposer.guess(tokens, [])[0][1]
    for novel in range(30, 50):
        tokens += [29, novel, 1, 2]
        trusting = proposer.guess(tokens, [])[0][1]
    assert wary < first / 10 and trusting > 2 * first
