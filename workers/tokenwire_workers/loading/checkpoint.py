"""Loads a model's weights into its stock transformers class."""

import copy
import hashlib
import json
import zlib
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from tokenwire_workers.loading import weights
from tokenwire_workers.loading.hardware import Hardware, is_quantised
from tokenwire_workers.loading.metadata import ModelMetadata
from tokenwire_workers.loading.quantised import is_expanded, quantisation_of, quantiser_options


class Checkpoint:
    """Holds a model's weights until a back end takes them, and a fingerprint that names them."""

    def __init__(self, metadata: ModelMetadata, hardware: Hardware | None = None) -> None:
        """With `hardware`, a model that is too large for it is refused before it is fetched."""
        self.metadata = metadata
        self._device = hardware.device if hardware else torch.device("cpu")
        with metadata.explain_errors():
            weights.refuse_adapter(metadata.source)
            if hardware:
                hardware.check_room(self._count_bytes(hardware))
        self._model: Any = self._load()
        self.fingerprint = self._take_fingerprint()

    def take_model(self) -> Any:
        """The stock model, less its towers for images and sound. The caller may take it apart.

        It is on the CPU in the checkpoint's type, unless its quantiser has put it on the device.
        """
        model, self._model = self._model, None
        return _without_towers(self._load() if model is None else model)

    def take_tower(self) -> Any:
        """The stock model's body with only its parts for images, which `take_model` then lacks."""
        model = self._model
        if not hasattr(model.base_model, "get_image_features"):  # its class for text has none
            config = copy.deepcopy(self.metadata.config)
            config.text_config.num_hidden_layers, config.text_config.layer_types = 0, []
            loader: Any = AutoModelForImageTextToText
            with quantiser_options(config, self._device) as options:
                options = {"config": config, "dtype": "auto", "output_loading_info": True} | options
                model, report = loader.from_pretrained(self.metadata.source, **options)
            weights.check_report(model, report | {"unexpected_keys": []})
        body, decoder = model.base_model, model.get_decoder()
        tower = copy.copy(body)
        tower._modules = {}  # torch has no public way to copy a module without its parts
        for name, part in list(body.named_children()):
            if decoder not in part.modules() and "audio" not in name:
                tower.add_module(name, part)
                setattr(body, name, None)
        tower.is_quantized = is_quantised(model)
        return tower.eval().requires_grad_(False)

    def _model_class(self) -> Any:
        config = self.metadata.config
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if has_vision and not is_causal and not config.is_encoder_decoder:
            return AutoModelForImageTextToText
        return AutoModelForCausalLM

    def _count_bytes(self, hardware: Hardware) -> int:
        """The least that the weights will take."""
        config = copy.deepcopy(self.metadata.config)
        if quantisation_of(config) and not is_expanded(config, hardware.device):
            return 0  # only its quantiser knows
        with torch.device("meta"):
            model = _without_towers(
                self._model_class().from_config(config, trust_remote_code=False)
            )
        if hardware.int8:  # the checkpoint is only mapped meanwhile, and can be evicted
            return int(model.num_parameters())
        dtype = (
            (self.metadata.config.dtype or torch.bfloat16) if hardware.is_cpu else hardware.dtype
        )
        return int(model.num_parameters() * dtype.itemsize)

    def _read_model(self) -> Any:
        source = self.metadata.source
        with quantiser_options(self.metadata.config, self._device) as options:
            try:
                model, report = self._model_class().from_pretrained(
                    source,
                    dtype="auto",
                    trust_remote_code=False,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # or its error would name none of them
                    **options,
                )
            except (RuntimeError, SafetensorError):
                weights.check_parts(source)
                raise
            if is_quantised(model):  # a quantiser may look for its kernels only now
                with torch.no_grad():
                    model(input_ids=torch.tensor([[0, 1]], device=self._device))
        if report["mismatched_keys"]:  # as is a stack of experts that lacks one
            weights.check_parts(source)
        weights.check_report(model, report)
        quantisation = quantisation_of(self.metadata.config)
        if not quantisation or quantisation.get("quant_method") == "fp8":
            weights.check_scales(source)
        return model

    def _load(self) -> Any:
        with self.metadata.explain_errors():
            model = self._read_model()
        for module in model.modules():
            # Gemma's was rounded to the checkpoint's type, which may not be the one computed in.
            if hasattr(module, "scalar_embed_scale"):
                device = module.embed_scale.device
                module.embed_scale = torch.tensor(module.scalar_embed_scale, device=device)
        return model.eval().requires_grad_(False)

    def _take_fingerprint(self) -> str:
        vocabulary = self.metadata.tokenizer.get_vocab()
        digest = hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode())
        if quantisation_of(self.metadata.config):  # how these lie in memory depends on the device
            for path in weights.weight_files(self.metadata.source):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        else:
            for parameter in self._model.parameters():
                data = parameter.detach().contiguous().view(-1).view(torch.uint8).numpy()
                digest.update(zlib.crc32(data.data).to_bytes(4))
        return digest.hexdigest()[:32]


def _without_towers(model: Any) -> Any:
    if model.config.get_text_config() is not model.config:
        decoder = model.get_decoder()
        for name, part in list(model.base_model.named_children()):
            if isinstance(part, PreTrainedModel) and decoder not in part.modules():
                setattr(model.base_model, name, None)
    return model
