"""The parts of the check that use torch. `Plan.apart` runs each in a process of its own."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from benchmarks import random_model
from benchmarks.gpu_check.plan import PROCESSES, Plan
from tests.support import local, models
from tests.support.mixed_run import compare_with_stock, load_on_the_fast_path
from tokenwire_workers.assembly import GPU_PREFILL_TOKENS
from tokenwire_workers.batch import PAGE
from tokenwire_workers.causal.worst_step import run_worst_step

TESTS = Path(__file__).parents[2] / "tests"
# The families' own widths of heads, since a kernel is compiled for each.
_WIDE = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 128}
# Larger experts would lose their graphs in float32, where transformers waits for the GPU.
_SIZES: dict[str, dict[str, int]] = {
    "qwen3": _WIDE,
    "qwen3_moe": {"head_dim": 128, "num_experts": 16},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "intermediate_size": 32},
    "gemma4": _WIDE | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512},
    "qwen3_5": _WIDE | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron3": {"head_dim": 128, "mamba_head_dim": 64, "ssm_state_size": 128},
}


class Verdicts:
    """A pytest plugin, for which a skip or a worker's warning is a failure too."""

    def __init__(self) -> None:
        self.passed, self.faults = 0, {}

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.faults[report.nodeid] = report.outcome

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed:
            self.faults[report.nodeid] = report.outcome
        elif "WARNING  tokenwire_workers" in report.caplog:
            self.faults.setdefault(report.nodeid, "fell back to a slow path")
        elif report.when == "call":
            self.passed += 1


def run_tests(plan: Plan, *chosen: str) -> dict[str, Any]:
    if plan.is_rehearsal:  # `make test` runs the others' twins
        chosen = chosen or (str(TESTS / "workers/cuda"), "-k", "pretended and llama")
    else:
        chosen = (str(TESTS / "workers"), str(TESTS / "system"), "-m", "gpu", "-n", str(PROCESSES))
    verdicts = Verdicts()
    code = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *chosen], [verdicts])
    assert not verdicts.faults, f"{len(verdicts.faults)} tests did not pass: {verdicts.faults}"
    assert code == 0, f"pytest ended with {code!r}"
    return {"passed": verdicts.passed}


def compare_logits(plan: Plan, family: str) -> dict[str, Any]:
    sizes = {} if plan.is_rehearsal else _SIZES[family]
    folder = models.save_model(plan.scratch / family, family, **sizes)
    with plan.gpu():
        compare = partial(compare_with_stock, folder, plan.device, unit=plan.unit)
        return {dtype: compare(dtype) for dtype in ("float32", "auto")}


def save_large_model(plan: Plan) -> str:
    folder = plan.scratch / plan.shape
    if not (folder / "tokenizer.json").exists():  # which is written last
        random_model.save(plan.shape, str(folder))
    return str(folder)


def fill_cache(plan: Plan) -> dict[str, Any]:
    """Every slot samples in the costliest way until the pages run out. Then the worst step runs."""
    folder = save_large_model(plan)
    with plan.gpu():
        model = load_on_the_fast_path(folder, **plan.settings | {"max_batch": plan.streams[-1]})
        decoder, rng = model.decoder, np.random.default_rng(0)
        pages = decoder.page_use[1]
        # A page short of its share, or of the context, so that each has room to grow.
        length = min(pages // model.slots * PAGE, model.context) - PAGE - 1
        options = {"temperature": 2, "top_p": 0.99, "top_logprobs": 20, "repetition_penalty": 1.1}
        options |= {"max_tokens": model.context - length, "ignore_eos": True}
        prompts = rng.integers(1, 60, (model.slots, length)).tolist()
        running = [local.prepare(model, prompt=prompt, **options) for prompt in prompts]
        steps = 0
        while decoder.page_use[0] < 0.99 * pages:
            decoder.step(running)
            steps += 1
            ended = [reply.take_update() for reply in running if reply.finished]
            assert not ended, f"a reply ended before the cache was full: {ended[0].get('error')}"
        budget = plan.settings.get("prefill_tokens", GPU_PREFILL_TOKENS)
        run_worst_step(model.metadata, model.slots, budget, decoder._backend)
        torch.cuda.synchronize()
        spare = torch.cuda.mem_get_info()[0]
    return {"shape": plan.shape, "cache_tokens": pages * PAGE, "steps": steps, "spare_bytes": spare}


def save_small_model(plan: Plan) -> str:
    return models.save_model(plan.scratch / "small")


def stock_logprobs(plan: Plan, folder: str, prompt: list[int], reply: list[int]) -> list[float]:
    logits = models.load_stock(folder)(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(reply)), reply].tolist()
