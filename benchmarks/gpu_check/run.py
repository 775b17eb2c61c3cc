"""Runs the stages, and writes the report after each."""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import serving
from benchmarks.gpu_check.plan import PROCESSES, Plan


def compare_families(plan: Plan) -> dict[str, Any]:
    with ThreadPoolExecutor(PROCESSES) as pool:
        runs = {name: pool.submit(plan.apart, "compare_logits", name) for name in plan.families}
    faults = {name: run.exception() for name, run in runs.items() if run.exception()}
    results = {name: run.result() for name, run in runs.items() if name not in faults}
    assert not faults, f"{faults}; the others gave {results}"
    return results


STAGES: dict[str, Callable[[Plan], Any]] = {
    "tests": lambda plan: plan.apart("run_tests"),
    "logits": compare_families,
    "memory": lambda plan: plan.apart("fill_cache"),
    "speed": serving.time_streams,
    "system": serving.kill_and_stop,
}
_LEAST_BYTES_FOR_8B = 30e9  # its weights, and a context of 32,000 with room to spare


def run_stages(plan: Plan, stages: dict[str, Callable[[Plan], Any]], machine: Any) -> bool:
    """A stage that fails doesn't spare the others, since one run should tell all that it can."""
    outcomes: dict[str, dict[str, Any]] = {name: {"outcome": "not run"} for name in stages}
    path, began = plan.results / "report.json", time.monotonic()

    def write() -> bool:
        passed = all(stage["outcome"] == "passed" for stage in outcomes.values())
        report = {"passed": passed, "rehearsal": plan.is_rehearsal, "machine": machine}
        report |= {"seconds": round(time.monotonic() - began), "stages": outcomes}
        path.write_text(json.dumps(report, indent=2) + "\n")
        return passed

    for name, stage in stages.items():
        print(f"gpu-check: {name}", flush=True)
        outcomes[name], started = {"outcome": "running"}, time.monotonic()
        write()
        try:
            outcomes[name] = {"outcome": "passed", "results": stage(plan)}
        except Exception as error:
            traceback.print_exc()
            outcomes[name] = {"outcome": "failed", "error": f"{type(error).__name__}: {error}"}
        outcomes[name]["seconds"] = round(time.monotonic() - started)
    passed = write()
    for name, stage in outcomes.items():
        print(f"{name:8}{stage['outcome']:8}{stage['seconds']:4} s  {stage.get('error', '')[:200]}")
    what = "the rehearsal, which proves nothing of a GPU," if plan.is_rehearsal else "the check"
    print(f"gpu-check: {what} {'passed' if passed else 'FAILED'}; see {path}")
    return passed


def _describe_gpu() -> dict[str, Any]:
    import torch

    if not torch.cuda.is_available():
        cause = "finds none" if torch.version.cuda else "was built without CUDA"
        sys.exit(
            f"gpu-check needs a GPU, and torch {torch.__version__} {cause}. "
            "To rehearse it on a CPU: make gpu-check ARGS=--cpu"
        )
    gpu = torch.cuda.get_device_properties(0)
    return {"gpu": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "bytes": gpu.total_memory}


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check", description=sys.modules[__package__].__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse every stage at a tiny size")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="of the stages")
    parser.add_argument("--shape", choices=["llama-8b", "llama-1b"], help="of the timed model")
    parser.add_argument("--results", type=Path, default=Path("gpu-check"), help="a folder")
    options = parser.parse_args()
    if not __debug__:
        sys.exit("gpu-check needs Python's assertions: unset PYTHONOPTIMIZE")
    for name in [
        name for name in os.environ if name.startswith(("TOKENWIRE_", "TRITON_INTERPRET"))
    ]:
        del os.environ[name]
    # The second keeps a look for a GPU from starting CUDA, which the tests' forks then couldn't.
    os.environ.update(HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    machine = {"gpu": None} if options.cpu else _describe_gpu()
    machine |= {"python": platform.python_version(), "cores": os.cpu_count()}
    machine |= {library: version(library) for library in ("torch", "transformers")}
    results = options.results.resolve()
    results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        if options.cpu:
            plan = Plan.rehearsal(results, Path(scratch))
        else:
            largest = "llama-8b" if machine["bytes"] >= _LEAST_BYTES_FOR_8B else "llama-1b"
            plan = Plan(results, Path(scratch), options.shape or largest)
        stages = {name: stage for name, stage in STAGES.items() if name in options.only}
        sys.exit(0 if run_stages(plan, stages, machine) else 1)
