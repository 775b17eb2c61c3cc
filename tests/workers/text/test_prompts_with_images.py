"""Images in the real templates of the families that read them."""

from copy import deepcopy
from types import SimpleNamespace

import pytest

from tests.support.families import FAMILIES, pipeline_for
from tests.support.vision import claim_for
from tokenwire.request import ToolCall
from tokenwire_workers.batch import ImageTokens

QWEN = ("<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>")
SPELLINGS = {"qwen3-vl": QWEN, "qwen3.5": QWEN, "gemma4": ("<|image|>",) * 2, "mistral-small3": ("[IMG]",) * 2}  # fmt: skip


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_image_is_where_it_was_sent_in_a_question_or_a_result(name):
    tokenizer, (token, spelling) = deepcopy(FAMILIES[name].tokenizer), SPELLINGS[name]
    tokenizer.add_tokens([token], special_tokens=True)
    token_id = tokenizer.convert_tokens_to_ids(token)

    def measure(claim, digest):
        count = len(claim.read_image(digest))
        return ImageTokens([token_id] * count, list(range(count)))

    model = SimpleNamespace(token=token, token_id=token_id, spelling=spelling, measure=measure)
    turns = [("user", b"12", f"Is {token} typed?"), ("assistant",), ("tool", "Read:", b"123")]
    claim = claim_for(turns)
    _, call, result = claim.request.messages
    call.tool_calls = [ToolCall(id="abcdefghi", function={"name": "f", "arguments": "{}"})]
    result.tool_call_id = "abcdefghi"

    pipeline = pipeline_for(tokenizer, images=model)
    ids = pipeline.prepare(claim).prompt_ids
    first, second = pipeline.place_images(claim, ids)
    assert (first.end - first.start, second.end - second.start, ids.count(token_id)) == (2, 3, 5)
    between = tokenizer.decode(ids[first.end : second.start])
    assert f"Is {token} typed?" in between and "Read:" in between
    assert spelling.replace(token, token * 3) in tokenizer.decode(ids[first.end :])
