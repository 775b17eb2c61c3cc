"""A family's stock processor and tower, and the little in which the families differ."""

import inspect

import torch
from PIL import Image

from tokenwire.errors import SetupError
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.batch import ImageTokens
from tokenwire_workers.loading.checkpoint import Checkpoint
from tokenwire_workers.loading.hardware import Hardware, is_quantised
from tokenwire_workers.vision.processors import PROCESSORS, load_processor

Pixels = dict[str, torch.Tensor]  # the arguments of the stock `get_image_features`
Processed = tuple[ImageTokens, list[Pixels]]


class Tower:
    """Turns a picture into tokens and pixels, and pixels into a row of features for each token."""

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware) -> None:
        """Raises `Unsupported`, with the reason why the model is text only."""
        self._config = config = checkpoint.metadata.config
        if config.model_type not in PROCESSORS:
            raise Unsupported(f"images are not implemented for its family, {config.model_type}")
        both_ways = getattr(config.get_text_config(), "use_bidirectional_attention", None)
        self.both_ways = both_ways == "vision"
        try:
            with checkpoint.metadata.explain_errors():
                self._processor = load_processor(checkpoint.metadata.source, config.model_type)
                self._body = checkpoint.take_tower()
        except SetupError as error:
            raise Unsupported(f"its processor or its tower can't be loaded ({error})") from None
        self.token: str = self._processor.image_token
        self.token_id: int = self._processor.image_token_id
        # Qwen's template writes the markers around an image, where others' processors do.
        start, end = (getattr(self._processor, f"vision_{at}_token", "") for at in ("start", "end"))
        self.spelling: str = start + self.token + end
        if not is_quantised(self._body):  # or its quantiser has placed it
            hardware.place(self._body)
        self._is_cpu, self._device = hardware.is_cpu, hardware.device
        self.select_device = hardware.select_device
        self._accepted = inspect.signature(self._body.get_image_features).parameters

    def process(self, picture: Image.Image) -> Processed:
        """The pixels come in tiles, where the family has them and each takes long."""
        inputs = self._processor(
            text=[self.token],
            images=[[picture]],
            add_special_tokens=False,
            padding=False,
            return_tensors="pt",
        )
        ids = inputs["input_ids"][0].tolist()
        rows = [row for row, token in enumerate(ids) if token == self.token_id]
        columns = 0
        if "image_grid_thw" in inputs:
            columns = (
                int(inputs["image_grid_thw"][0, 2]) // self._processor.image_processor.merge_size
            )
        pixels = {name: torch.as_tensor(inputs[name]) for name in self._accepted if name in inputs}
        if self._config.model_type == "mistral3" and len(rows) == 1:  # it would squeeze a lone row
            pixels = {name: torch.cat([each, each]) for name, each in pixels.items()}
        tiles = [pixels]
        if self._config.model_type == "idefics3" and self._is_cpu:
            count = pixels["pixel_values"].shape[1]
            tiles = [{k: each[:, [tile]] for k, each in pixels.items()} for tile in range(count)]
        return ImageTokens(ids, rows, columns, self.both_ways), tiles

    @torch.inference_mode()
    def encode(self, pixels: Pixels) -> torch.Tensor:
        """On the CPU. Beside a row's embedding lies what Qwen3-VL adds to its first layers."""
        inputs = {name: each.to(self._device) for name, each in pixels.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._body.dtype)
        output = self._body.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *output.get("deepstack_features", ())]
        return torch.cat([level[0] for level in levels], dim=1).cpu()
