"""Each family's processor, which resizes a picture and spells its tokens."""

from typing import Any

from transformers import Gemma4Processor, Idefics3Processor, ProcessorMixin, Qwen3VLProcessor


class PixtralProcessor(ProcessorMixin):
    """Stands in for transformers' own, which can't be imported without torchvision."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)  # type: ignore[no-untyped-call]
        self.image_token = "[IMG]"
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        self._side = patch_size * spatial_merge_size  # of what one token stands for, in pixels
        self.images_kwargs: Any = {"patch_size": self._side}

    def replace_image_token(self, image_inputs: Any, image_idx: int, **kwargs: Any) -> str:
        rows, columns = (int(side) // self._side for side in image_inputs["image_sizes"][image_idx])
        return "[IMG_BREAK]".join([self.image_token * columns] * rows) + "[IMG_END]"


# By `model_type`: the families whose logits are tested against transformers'.
PROCESSORS: dict[str, Any] = {
    "idefics3": Idefics3Processor,  # SmolVLM
    "mistral3": PixtralProcessor,
    "gemma4": Gemma4Processor,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3VLProcessor),
}


def load_processor(source: str, model_type: str) -> Any:
    """Without its parts for video and sound."""
    stock = PROCESSORS[model_type]
    unchecked = {"check_argument_for_proper_class": lambda *_: None}
    processor: Any = type(stock.__name__, (stock,), unchecked)
    absent = set(stock.get_attributes()) - {"image_processor", "tokenizer"}
    return processor.from_pretrained(
        source, trust_remote_code=False, **dict.fromkeys(absent, False)
    )
