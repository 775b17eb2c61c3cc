"""Tiny diffusion models with known answers, and a gate that lets a worker's passes through."""

import hashlib
import json
import random
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from string import ascii_lowercase

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from tests.support.models import BOS, END, EOS, byte_tokenizer, random_model
from tests.support.tools import CACHE

BLOCK = 4
COPIED = 10  # letters in a prompt for the model that copies
LETTERS = "abcdefgh"
_LOOK_AHEAD = 8
_BATCH = 32


def masked_tokenizer():
    tokenizer = byte_tokenizer("{{ bos_token }}{{ messages[-1].content }}")
    tokenizer.add_special_tokens({"mask_token": "<mask>", "sep_token": "<|end|>"})
    return tokenizer


_TOKENIZER = masked_tokenizer()
MASK = _TOKENIZER.mask_token_id
VOCABULARY = len(_TOKENIZER)


def _ids(letters):
    return _TOKENIZER.convert_tokens_to_ids(list(letters))


def rest_of_alphabet(prompt):
    return ascii_lowercase.partition(prompt[-1])[2]


def edit_config(folder, **fields):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def _save(model, folder, **fields):
    model.save_pretrained(folder)
    _TOKENIZER.save_pretrained(folder)
    edit_config(folder, **fields)
    return str(folder)


def save_random(folder, architecture, **fields):
    """A random stock model, and a folder in which its config has other `fields`."""
    model = random_model(architecture, VOCABULARY)
    return model, _save(model, folder, **fields)


def _train(model, steps, rate, examples):
    """`examples` gives the model's inputs, and labels that are -100 where nothing is masked."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    optimiser = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, total_steps=steps, pct_start=0.15, cycle_momentum=False
    )
    for _ in range(steps):
        inputs, labels = examples()
        asked = labels >= 0
        states = model.base_model(**inputs).last_hidden_state[asked]
        head = model.cls if hasattr(model, "cls") else model.lm_head
        torch.nn.functional.cross_entropy(head(states), labels[asked]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    torch.set_num_threads(threads)
    return model


def trained(train, folder):
    """Training takes seconds, so its result is kept for as long as its code and libraries are."""
    code = [Path(__file__).with_name(name).read_text() for name in ("diffusion.py", "models.py")]
    recipe = repr([train.__name__, code, torch.__version__, transformers.__version__])
    kept = CACHE / "tokenwire/trained" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
            (new := Path(scratch, "model")).mkdir()
            train(new)
            with suppress(OSError):  # another process was first
                new.rename(kept)
    return str(shutil.copytree(kept, folder, dirs_exist_ok=True))


def train_copier(folder):
    """A BERT that repeats a prompt of COPIED LETTERS, and ends."""
    torch.manual_seed(0)
    rng = random.Random(0)

    def examples():
        prompts = [_ids(rng.choices(LETTERS, k=COPIED)) for _ in range(_BATCH)]
        start = 1 + COPIED + rng.randrange(0, COPIED, BLOCK)
        length = start + BLOCK + _LOOK_AHEAD
        clean = torch.tensor([[*[BOS, *p, *p, *[EOS] * length][:length], END] for p in prompts])
        at = torch.arange(length + 1)
        shown = (torch.rand(clean.shape) < torch.rand(_BATCH, 1) - 0.3) & (at < start + BLOCK)
        hidden = (at >= start) & (at < length) & ~shown
        return {"input_ids": clean.where(~hidden, MASK)}, clean.where(hidden, -100)

    config = AutoConfig.for_model(
        "bert",
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=48,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.1,
        pad_token_id=None,
    )
    model = _train(AutoModelForMaskedLM.from_config(config), 350, 4e-3, examples)
    Path(folder, "generation_config.json").write_text('{"repetition_penalty": 1.0}')
    return _save(model, folder)


def train_counter(folder):
    """A block-causal Qwen3, saved as SDAR is, that goes on with the alphabet and ends after z."""
    torch.manual_seed(0)
    rng = random.Random(0)
    alphabet = _ids(ascii_lowercase)

    def examples():
        length = BLOCK * rng.choice([1, 2, 2, 3, 4, 5, 6, 7])
        firsts = [rng.randrange(min(26, 32 - length)) for _ in range(_BATCH)]
        clean = torch.tensor([[BOS, *alphabet[f:], *[EOS] * length][:length] for f in firsts])
        at = torch.arange(length)
        hidden = torch.rand(clean.shape) > torch.rand(_BATCH, 1) - 0.4
        hidden &= at >= max(2, length - BLOCK)
        mask = torch.zeros(length, length).masked_fill(at[:, None] // BLOCK < at // BLOCK, -1e9)
        inputs = {"input_ids": clean.where(~hidden, MASK), "attention_mask": mask[None, None]}
        return inputs, clean.where(hidden, -100)

    config = AutoConfig.for_model(
        "qwen3",
        vocab_size=VOCABULARY,
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=64,
        eos_token_id=EOS,
        use_cache=False,
    )
    model = _train(AutoModelForCausalLM.from_config(config), 500, 6e-3, examples)
    return _save(model, folder, model_type="sdar", mask_token_id=MASK)


class Gate:
    """Holds a cluster's diffusion workers before a pass. A file, so it works across processes."""

    def __init__(self, folder):
        self._path = Path(folder, "passes")

    def allow(self, nfe=10**9):
        """Let each generation have this many passes in all."""
        self._path.with_suffix(".new").write_text(str(nfe))
        self._path.with_suffix(".new").replace(self._path)

    def guard(self, decoder):
        """The worker's end. A held generation sits steps out, so the engine still runs."""
        step = decoder.step

        def guarded(generations):
            allowed = int(self._path.read_text()) if self._path.exists() else 10**9
            if free := [each for each in generations if each.counters.get("nfe", 0) < allowed]:
                step(free)
            else:
                time.sleep(0.005)

        decoder.step = guarded
