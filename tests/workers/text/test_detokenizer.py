import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.models import byte_tokenizer, sentencepiece_tokenizer
from tests.support.tools import fetched
from tokenwire.settings import DEFAULT_MODEL
from tokenwire_workers.text.detokenizer import Detokenizer
from tokenwire_workers.text.stop_strings import StopFilter
from tokenwire_workers.text.vocabulary import Vocabulary


def stream(vocabulary, tokens, stops=(), context=()):
    """The pieces as a reply would send them, the held-back end last, and the tokens used."""
    text, stop, pieces = Detokenizer(vocabulary, context), StopFilter(stops), []
    for token in tokens:
        pieces.append(stop.add(text.add(token)))
        if stop.stopped:
            break
    return [*pieces, stop.ending_with(text.held)], tokens[: len(pieces)]


def any_tokens(tokenizer):
    """Any ids at all, mixed with the tokens of real text, so that characters get split."""
    single = st.integers(0, len(tokenizer) - 1).map(lambda token: [token])
    spelt = st.text("ab é日🙂\n", max_size=4).map(
        lambda text: tokenizer.encode(text, add_special_tokens=False)
    )
    return st.lists(single | spelt, max_size=12)


def valid_bytes_only(tokenizer):
    """SentencePiece's decoder answers one stray byte by blanking the good ones around it too."""
    words = st.sampled_from([0, 1, 2, *range(259, len(tokenizer))]).map(lambda token: [token])
    spelt = st.text(" é日🙂\n", max_size=3).map(lambda text: [3 + byte for byte in text.encode()])
    return st.lists(words | spelt, max_size=12)


@pytest.fixture(scope="module", params=["bytes", "real", "sentencepiece"])
def case(request):
    if request.param == "sentencepiece":
        tokenizer = sentencepiece_tokenizer()
        return tokenizer, Vocabulary(tokenizer, []), valid_bytes_only(tokenizer)
    real = request.param == "real"
    tokenizer = AutoTokenizer.from_pretrained(fetched(DEFAULT_MODEL)) if real else byte_tokenizer()
    return tokenizer, Vocabulary(tokenizer, []), any_tokens(tokenizer)


@settings(max_examples=400)
@given(data=st.data())
def test_joined_pieces_equal_the_one_shot_decode_cut_at_the_first_stop(case, data):
    tokenizer, vocabulary, groups = case

    def decode(ids):
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    tokens = [token for group in data.draw(groups) for token in group]
    whole = decode(tokens)
    parts = [whole[i : i + n] for i in range(len(whole)) for n in (1, 2, 5)] or ["a"]
    near_miss = st.sampled_from(parts).map(lambda part: part + "§")
    stops = data.draw(st.lists(st.sampled_from(parts) | near_miss, max_size=3))
    pieces, used = stream(vocabulary, tokens, stops)

    # The tokens that were used may end inside a character, which the next would complete.
    said = decode(used) if len(used) == len(tokens) else decode(used).rstrip("\ufffd")
    said += "\ufffd" * (len(whole) - len(said) - len(whole[len(said) :].lstrip("\ufffd")))
    spans = [(said.index(stop) + len(stop), said.index(stop)) for stop in stops if stop in said]
    cut = min(spans)[1] if spans else None
    assert "".join(pieces) == said[:cut]
    assert cut is not None or len(used) == len(tokens)
    assert not any(stop in "".join(pieces) for stop in stops)


def test_a_continuation_keeps_its_leading_space_and_a_chat_reply_has_none():
    tokenizer = sentencepiece_tokenizer()
    vocabulary = Vocabulary(tokenizer, [])
    good, *reply = tokenizer.convert_tokens_to_ids(["▁Good", "▁morning", "▁all"])
    assert stream(vocabulary, reply, context=[1, good])[0] == [" morning", " all", ""]
    assert stream(vocabulary, reply)[0] == ["morning", " all", ""]


def test_a_stray_byte_spoils_only_itself():
    vocabulary = Vocabulary(sentencepiece_tokenizer(), [])
    tokens = [3 + byte for byte in b"\xff" + "☕".encode()]
    assert stream(vocabulary, tokens)[0] == ["\ufffd", "", "", "☕", ""]


def test_an_eos_that_is_an_ordinary_token_and_ids_past_the_vocabulary_have_no_text():
    tokenizer = byte_tokenizer()
    red = tokenizer.convert_tokens_to_ids("red")
    assert stream(Vocabulary(tokenizer, [red]), [red, 5000])[0] == ["", "", ""]
