"""A model that says and does what a test tells it, when the prompt names a script.

A script is a file, so that it works across processes and while Redis is down.
"""

import json
import os
import re
import secrets
import signal
import time
from pathlib import Path

import torch

from tests.support.models import EOS, byte_tokenizer, spell

_MARK = re.compile(r"@@(\w+)@@")
_TOKENIZER = byte_tokenizer()


def token_ids(pieces):
    """An int is a token id. A text is one token if the vocabulary has it, else its bytes."""
    vocabulary, ids = _TOKENIZER.get_vocab(), []
    for piece in pieces:
        if isinstance(piece, int):
            ids.append(piece)
        else:
            name = spell(piece)
            ids += [vocabulary[name]] if name in vocabulary else [vocabulary[c] for c in name]
    return ids


class Script:
    """The test's end. `fault` is raise, nan, crash or hang, and strikes at token `fault_at`."""

    def __init__(self, folder, pieces=(), *, endless=False, gated=False, fault=None, fault_at=0):
        name = secrets.token_hex(4)
        self.prompt = f"@@{name}@@"
        self.ids = token_ids(pieces)
        self._path = Path(folder, name)
        plan = {"ids": self.ids, "endless": endless, "fault": fault, "fault_at": fault_at}
        self._path.write_text(json.dumps(plan))
        for suffix in (".entered", ".computed"):
            self._path.with_suffix(suffix).touch()
        self.allow(0 if gated else None)

    def rewrite(self, *pieces):
        plan = json.loads(self._path.read_text()) | {"ids": token_ids(pieces)}
        self._path.write_text(json.dumps(plan))

    def allow(self, count=None):
        """Let the model compute this many tokens in all, or any number."""
        draft = self._path.with_suffix(".draft")
        draft.write_text(str(10**9 if count is None else count))
        draft.replace(self._path.with_suffix(".allowed"))

    @property
    def entered(self):
        """Forward passes that have begun on it, those for a part of its prompt too."""
        return self._path.with_suffix(".entered").stat().st_size

    @property
    def computed(self):
        return self._path.with_suffix(".computed").stat().st_size


class ScriptedBackend:
    """The worker's end: a real back end, whose logits are replaced for scripted prompts."""

    def __init__(self, real, folder, generation_of, step_seconds=0):
        self.name, self.pages, self.release = real.name, real.pages, real.release
        self._real, self._folder, self._generation_of = real, Path(folder), generation_of
        self._step_seconds = step_seconds

    def paces(self, generation):
        """Whether a test counts on one forward pass for each of its tokens."""
        return bool(self._step_seconds or _scripts_in(generation))

    def forward(self, chunks):
        time.sleep(self._step_seconds)
        logits, row = self._real.forward(chunks).clone(), 0
        for chunk in chunks:
            row += chunk.num_logits
            generation = self._generation_of(chunk.key)
            if names := _scripts_in(generation):
                path = self._folder / names[-1]
                _count(path.with_suffix(".entered"))
                position = len(generation.token_ids)
                while int(path.with_suffix(".allowed").read_text()) <= position:
                    time.sleep(0.002)
                if chunk.end == len(chunk.key.tokens):
                    _play(path, position, logits[row - 1])
        return logits


def _scripts_in(generation):
    return _MARK.findall(_TOKENIZER.decode(generation.prompt_ids))


def _play(path, position, logits):
    plan = json.loads(path.read_text())
    fault = plan["fault"] if position == plan["fault_at"] else None
    if fault == "raise":
        raise RuntimeError("a scripted failure")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang" and not path.with_suffix(".hung").exists():
        path.with_suffix(".hung").touch()
        time.sleep(600)
    ids = plan["ids"]
    if plan["endless"]:
        time.sleep(0.01)  # or it would fill the context before a test can act
        position %= len(ids)
    logits.fill_(torch.nan if fault == "nan" else -50)
    logits[ids[position] if position < len(ids) else EOS] = 50
    _count(path.with_suffix(".computed"))


def _count(path):
    with path.open("ab") as file:
        file.write(b".")
