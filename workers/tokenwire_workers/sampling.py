"""Draws the next token of every row at once, each by its own options, on the logits' device."""

import hashlib
import math
import struct
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from tokenwire.request import Request
from tokenwire_workers.batch import Mask, SampledToken
from tokenwire_workers.kernels.cpu.truncation import truncate

Tensor = torch.Tensor

_BLOCK = 256  # a draw picks a block of the vocabulary, then a token in it
_CANDIDATES = 1024  # on a GPU, top-k and top-p are settled among these, or else by a full sort
_GREEDY_BELOW = 1e-5
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def uniforms(*key: int) -> tuple[float, float]:
    """Two numbers in (0, 1) that depend on nothing but `key`, so any worker draws the same."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    first, second = ((word >> 9) + 0.5 for word in struct.unpack("<2I", digest))
    return first / 2**23, second / 2**23


class _Amounts:
    """A number for each of some tokens, in flat arrays so that a step need only join them."""

    def __init__(self, amounts: dict[int, float]) -> None:
        self.tokens, self.values = array("i", amounts), array("d", amounts.values())
        self._places = {token: place for place, token in enumerate(amounts)}

    def add(self, token: int, amount: float) -> None:
        if self._places.setdefault(token, len(self.tokens)) == len(self.tokens):
            self.tokens.append(token)
            self.values.append(0)
        self.values[self._places[token]] += amount


class Sampler:
    """One request's options, and the tokens that its penalties count."""

    def __init__(self, request: Request, defaults: dict[str, Any], prompt: Iterable[int]) -> None:
        chosen = defaults | request.model_dump(include=set(defaults), exclude_none=True)
        self.temperature: float = chosen["temperature"]
        self.top_p: float = chosen["top_p"]
        self.top_k: int = max(0, chosen["top_k"])
        self.min_p: float = chosen["min_p"]
        self.repetition_penalty: float = chosen["repetition_penalty"]
        self.greedy = self.temperature < _GREEDY_BELOW or self.top_k == 1 or self.top_p == 0
        self.truncates = self.top_k > 0 or self.top_p < 1
        self.top_logprobs = request.top_logprobs if request.wants_logprobs else None
        self.seed = request.seed or 0
        self.position = 0
        self.seen = _Amounts(dict.fromkeys(prompt if self.repetition_penalty != 1 else (), 0))
        self.biases = _Amounts({int(token): bias for token, bias in request.logit_bias.items()})
        self._presence_penalty = request.presence_penalty
        self._frequency_penalty = request.frequency_penalty
        self._generated: set[int] = set()

    def accept(self, token: int) -> None:
        self.position += 1
        if self.repetition_penalty != 1:
            self.seen.add(token, 0)
        if self._presence_penalty or self._frequency_penalty:
            penalty = self._frequency_penalty + (
                0 if token in self._generated else self._presence_penalty
            )
            self._generated.add(token)
            self.biases.add(token, -penalty)


@torch.inference_mode()
def sample(
    logits: Tensor, samplers: list[Sampler], banned: dict[int, Mask] | None = None
) -> list[SampledToken]:
    """Overwrites `logits`. Waits for the device once, unless a row needs a full sort."""
    tops = [sampler.top_logprobs for sampler in samplers if sampler.top_logprobs is not None]
    logprobs = logits.log_softmax(-1) if tops else None
    _penalise(logits, samplers)
    if banned:
        masked = _upload(list(banned), logits, np.int64)
        masks = _upload_masks(list(banned.values()), logits)
        logits[masked] = logits[masked].masked_fill_(masks, -torch.inf)
    if logits.is_cpu and not tops and all(sampler.greedy for sampler in samplers):
        # Each torch call is slow here, since the step has swept its code from the CPU's caches.
        scores = logits.numpy()
        best = enumerate(scores.argmax(-1).tolist())
        return [
            SampledToken(token if math.isfinite(scores[row, token]) else None)
            for row, token in best
        ]
    peaks = logits.amax(-1)
    weights = None
    if random := [row for row, sampler in enumerate(samplers) if not sampler.greedy]:
        drawing = [samplers[row] for row in random]
        rows = slice(None) if len(random) == len(samplers) else _upload(random, logits, np.int64)
        weights = _to_weights(logits[rows], peaks[rows], drawing)
    candidates = _CANDIDATES
    while True:
        tokens = _argmax(logits) if len(random) < len(samplers) else peaks.long()
        settled = torch.ones_like(peaks, dtype=torch.bool)
        if weights is not None:
            tokens[rows], settled[rows] = _draw(weights, drawing, candidates)
        tokens.clamp_(0, logits.shape[1] - 1)
        columns = {"token": tokens, "finite": peaks.isfinite(), "settled": settled}
        if logprobs is not None:
            columns |= _logprob_columns(logprobs, tokens, max(tops))
        results = _download(columns)
        if all(result["settled"] or not result["finite"] for result in results):
            break
        candidates = logits.shape[1] + _BLOCK
    return [
        _sampled_token(result, sampler.top_logprobs) if result["finite"] else SampledToken(None)
        for result, sampler in zip(results, samplers, strict=True)
    ]


@torch.inference_mode()
def score(logits: Tensor, tokens: list[int], top: int) -> list[SampledToken]:
    """How likely each row found a token that is already known."""
    ids = _upload(tokens, logits, np.int64)
    columns = {"token": ids} | _logprob_columns(logits.log_softmax(-1), ids, top)
    return [_sampled_token(result, top) for result in _download(columns)]


def _upload(values: Any, like: Tensor, dtype: Any = np.float32) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype)).to(like.device, non_blocking=True)


def _upload_masks(masks: list[Mask], like: Tensor) -> Tensor:
    """They cross to a device as bits, which are an eighth of the bytes."""
    if like.is_cpu:
        return _upload(masks, like, np.bool_)
    packed = _upload([np.packbits(mask, bitorder="little") for mask in masks], like, np.uint8)
    bits = _upload(1 << np.arange(8), like, np.uint8)
    return (packed[:, :, None] & bits).bool().flatten(1)[:, : like.shape[1]]


def _download(columns: dict[str, Tensor]) -> list[dict[str, Any]]:
    """Each row's values by name. They cross as one float32 tensor, to wait for the device once."""
    flat = torch.cat([column.flatten().float() for column in columns.values()]).cpu()
    parts = flat.split([column.numel() for column in columns.values()])
    lists = [
        part.view(column.shape).to(column.dtype).tolist()
        for part, column in zip(parts, columns.values(), strict=True)
    ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _argmax(logits: Tensor) -> Tensor:
    # NumPy's is vectorised on the CPU, and torch's is not.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _penalise(logits: Tensor, samplers: list[Sampler]) -> None:
    def join(arrays: "list[array[Any]]") -> np.ndarray:
        return np.frombuffer(bytearray().join(arrays), arrays[0].typecode)

    def cells(amounts: list[_Amounts]) -> tuple[Tensor, Tensor]:
        tokens = _upload(join([each.tokens for each in amounts]), logits, np.int32)
        counts = _upload([len(each.tokens) for each in amounts], logits, np.int64)
        return torch.repeat_interleave(counts, output_size=len(tokens)), tokens  # so with no wait

    if any(sampler.seen.tokens for sampler in samplers):
        at = cells([sampler.seen for sampler in samplers])
        factors = _upload([sampler.repetition_penalty for sampler in samplers], logits)[at[0]]
        old = logits[at]
        logits[at] = torch.where(old < 0, old * factors, old / factors)
    if any(sampler.biases.tokens for sampler in samplers):
        biases = _upload(join([sampler.biases.values for sampler in samplers]), logits)
        logits[cells([sampler.biases for sampler in samplers])] += biases


def _to_weights(logits: Tensor, peaks: Tensor, samplers: list[Sampler]) -> Tensor:
    """Probabilities scaled so that the likeliest is 1, padded to whole blocks."""
    weights = logits.sub_(peaks[:, None])
    if any(sampler.temperature != 1 for sampler in samplers):
        weights.mul_(_upload([[1 / sampler.temperature] for sampler in samplers], logits))
    weights.exp_()
    padding = -weights.shape[1] % _BLOCK
    return torch.nn.functional.pad(weights, (0, padding)) if padding else weights


def _draw(weights: Tensor, samplers: list[Sampler], candidates: int) -> tuple[Tensor, Tensor]:
    """A token for each row, and whether `candidates` were enough to find its cut-off."""
    settled = torch.ones(len(weights), dtype=torch.bool, device=weights.device)
    if weights.is_cpu:
        for row, sampler in zip(weights.numpy(), samplers, strict=True):
            if sampler.truncates or sampler.min_p:
                truncate(row, sampler.top_k, sampler.top_p, sampler.min_p)
    elif any(sampler.truncates or sampler.min_p for sampler in samplers):
        weights, settled = truncate_on_device(weights, samplers, candidates)
    draws = [uniforms(sampler.seed, sampler.position) for sampler in samplers]
    block_draw, token_draw = _upload(draws, weights).split(1, 1)
    blocks = weights.view(len(weights), -1, _BLOCK)
    block = _pick(blocks.sum(-1), block_draw)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    return (block * _BLOCK + _pick(inside, token_draw))[:, 0], settled


def truncate_on_device(
    weights: Tensor, samplers: list[Sampler], candidates: int
) -> tuple[Tensor, Tensor]:
    """The weights with what is cut off zeroed, and the rows for which that is certain."""
    options = [(sampler.min_p, sampler.top_k, sampler.top_p) for sampler in samplers]
    floor, top_k, top_p = _upload(options, weights).split(1, 1)
    settled = torch.ones_like(floor, dtype=torch.bool)
    if truncating := [row for row, sampler in enumerate(samplers) if sampler.truncates]:
        if candidates == _CANDIDATES and all(samplers[row].top_k for row in truncating):
            candidates = min(candidates, max(samplers[row].top_k for row in truncating))
        all_rows = len(truncating) == len(samplers)
        rows = slice(None) if all_rows else _upload(truncating, weights, np.int64)
        cutoff, settled[rows] = _cutoff(weights[rows], top_k[rows], top_p[rows], candidates)
        floor[rows] = floor[rows].maximum(cutoff)
    return weights.where(weights >= floor, 0), settled[:, 0]


def _cutoff(weights: Tensor, top_k: Tensor, top_p: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The least weight that top-k and then top-p keep. Tokens that tie with it are kept too."""
    count = min(count, weights.shape[1])
    best = weights.topk(count).values
    cumulative = best.cumsum(-1)
    last = (top_k.where(top_k > 0, count).clamp(max=count) - 1).long()
    total_mass = weights.view(len(weights), -1, _BLOCK).sum(-1).cumsum(-1)[:, -1:]
    target_mass = top_p * cumulative.gather(1, last).where(top_k > 0, total_mass)
    enough = (cumulative < target_mass).sum(-1, keepdim=True).where(top_p < 1, count)
    settled = torch.where(top_k > 0, top_k <= count, enough < count)
    return best.gather(1, last.minimum(enough)), settled | (count == weights.shape[1])


def _pick(weights: Tensor, draw: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1)
    index = (cumulative < draw * cumulative[:, -1:]).sum(-1, keepdim=True)
    return index.clamp_(max=weights.shape[1] - 1)


def _logprob_columns(logprobs: Tensor, tokens: Tensor, top: int) -> dict[str, Tensor]:
    best = logprobs.topk(min(top, logprobs.shape[1]))
    values = torch.cat((logprobs.gather(1, tokens[:, None]), best.values), 1)
    values = values.nan_to_num(_LOWEST_LOGPROB).clamp(min=_LOWEST_LOGPROB)
    return {"logprob": values[:, 0], "top_logprobs": values[:, 1:], "top_ids": best.indices}


def _sampled_token(result: dict[str, Any], top: int | None) -> SampledToken:
    if top is None:
        return SampledToken(result["token"])
    pairs = zip(result["top_ids"], result["top_logprobs"], strict=True)
    return SampledToken(result["token"], result["logprob"], tuple(pairs)[:top])
