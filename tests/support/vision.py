"""A tiny checkpoint of each family that reads images, and what transformers makes of a chat."""

import hashlib
import io
import json
import secrets
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import models
from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.content import Image as ImagePart
from tokenwire.content import Text
from tokenwire.request import Request

_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 48,
    "patch_size": 4,
    "num_position_embeddings": 64,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "spelling": "<|vision_start|><|image_pad|><|vision_end|>",
    "processor": "Qwen3VLProcessor",
    "pixels": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 64, "longest_edge": 2**14},
    },
}
_QWEN3_VL = _QWEN | {"vision": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}}
_QWEN3_5 = _QWEN | {"vision": _QWEN_TOWER}
_HYBRID = models.ARCHITECTURES["qwen3_5"][1] | {
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}
}
_GEMMA4 = {
    "kind": "gemma4",
    "text": "gemma4",
    "vision": _TOWER
    | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 256},
    "tokens": {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    "processor": "Gemma4Processor",
    "pixels": {
        "image_processor_type": "Gemma4ImageProcessor",
        "patch_size": 4,
        "max_soft_tokens": 70,
    },
}
FAMILIES = {
    "idefics3": {
        "text": "llama",
        "vision": _TOWER | {"image_size": 32, "patch_size": 4},
        "tokens": {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "global_token": "<global-img>",
        },
        "processor": "Idefics3Processor",
        "options": {"image_seq_len": 16},
        "pixels": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
    },
    "mistral3": {
        "text": "mistral",
        "vision": _TOWER
        | {"model_type": "pixtral", "patch_size": 4, "image_size": 256, "head_dim": 8},
        "tokens": {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "processor": "PixtralProcessor",
        "options": {"patch_size": 4, "spatial_merge_size": 2, "image_token": "[IMG]"},
        "pixels": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 4,
            "size": {"longest_edge": 256},
        },
    },
    "gemma4": _GEMMA4,
    "gemma4_both_ways": _GEMMA4 | {"text_config": {"use_bidirectional_attention": "vision"}},
    "qwen3_vl": _QWEN3_VL | {"text": "qwen3_vl_text", "text_config": {"rope_parameters": _MROPE}},
    "qwen3_vl_moe": _QWEN3_VL
    | {"text": "qwen3_vl_moe_text", "text_config": {"rope_parameters": _MROPE} | _EXPERTS},
    "qwen3_5": _QWEN3_5 | {"text": "qwen3_5_text", "text_config": _HYBRID},
    "qwen3_5_moe": _QWEN3_5
    | {
        "text": "qwen3_5_moe_text",
        "text_config": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
    },
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else '(IMAGE)' }}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_seeing_model(folder, name):
    family = FAMILIES[name]
    token = family["tokens"]["image_token"]
    tokenizer = models.byte_tokenizer(_TEMPLATE.replace("IMAGE", family.get("spelling", token)))
    tokenizer.add_tokens(list(family["tokens"].values()), special_tokens=True)
    ids = {"image_token_id": tokenizer.convert_tokens_to_ids(token)}
    if name == "mistral3":
        ids = {"image_token_index": ids["image_token_id"]}
    text_config = {"vocab_size": len(tokenizer)} | family.get("text_config", {})
    kind = family.get("kind", name)
    models.save_vision_model(
        folder, kind, family["text"], family["vision"], text_config=text_config, **ids
    )
    tokenizer.save_pretrained(folder)
    for file, fields in {
        "tokenizer_config.json": family["tokens"],
        "preprocessor_config.json": family["pixels"],
        "processor_config.json": family.get("options", {}),
    }.items():
        path = Path(folder, file)
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields)
        )
    return str(folder)


def picture(seed, width=88, height=48):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def claim_for(turns, tenant="", prompt_ids=None, **options):
    """A turn is a role, and then texts, pictures or files' bytes."""
    files, messages = {}, []
    for role, *items in turns:
        parts = []
        for item in items:
            data = saved(item) if isinstance(item, Image.Image) else item
            if isinstance(data, bytes):
                files[digest := hashlib.sha256(data).hexdigest()] = data
            parts.append(ImagePart(digest) if isinstance(data, bytes) else Text(item))
        messages.append({"role": role, "content": tuple(parts)})
    defaults = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "top_logprobs": 20}
    request = Request(messages=messages, **defaults | {"logprobs": True} | options)
    address = keys.address(tenant, secrets.token_hex(4))
    return Claim(address, "fence", 0, request, prompt_ids, [], 0, read_image=files.__getitem__)


def stock_processor(folder, name):
    """Its video and audio parts need libraries that aren't installed, so it gets none."""
    if name == "mistral3":  # its module takes one function from a sibling that needs torchvision
        sibling = "transformers.models.pixtral.image_processing_pixtral"
        sys.modules[sibling] = import_module(
            "transformers.models.pixtral.image_processing_pil_pixtral"
        )
        stock = import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor
        del sys.modules[sibling]
    else:
        stock = getattr(transformers, FAMILIES[name]["processor"])
    lenient = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    absent = set(stock.get_attributes()) & {"video_processor", "feature_extractor"}
    return lenient.from_pretrained(folder, **dict.fromkeys(absent, False))


def stock_reply(model, processor, turns, count):
    """The prompt's ids, the greedy ids, and the logits of each step, from `generate`."""
    messages = [
        {
            "role": role,
            "content": [
                {"type": "text", "text": i} if isinstance(i, str) else {"type": "image"}
                for i in items
            ],
        }
        for role, *items in turns
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [item for turn in turns for item in turn if isinstance(item, Image.Image)]
    inputs = processor(
        text=[text], images=[images], add_special_tokens=False, padding=False, return_tensors="pt"
    )
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt = inputs["input_ids"][0].tolist()
    return prompt, output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)
