"""A token's logprob and its alternatives, as events carry them."""

from tokenwire.protocol import Score
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.text.vocabulary import Vocabulary


def describe_score(vocabulary: Vocabulary, sampled: SampledToken, with_top: bool) -> Score:
    assert sampled.token_id is not None
    score = _describe(vocabulary, sampled.token_id, sampled.logprob)
    if with_top:
        score["top_logprobs"] = [_describe(vocabulary, *other) for other in sampled.top]
    return score


def _describe(vocabulary: Vocabulary, token: int, logprob: float | None) -> Score:
    score = Score(token_id=token, bytes=list(vocabulary.own_bytes(token)), logprob=logprob)
    if vocabulary.is_hidden(token):
        score["special"] = True
    return score
