"""Runs an example with only the packages that its reader has, though the tests have more."""

import re
import sys
import tomllib
from functools import cache
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Importing a module that is None in sys.modules raises ModuleNotFoundError.
_RUN_WITHOUT = """
import runpy, sys
_, hidden, *sys.argv = sys.argv
for name in hidden.split():
    sys.modules.setdefault(name, None)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_distributions = cache(packages_distributions)


def as_its_reader(example):
    """The command for examples/`example` after `make run` and its line in the README."""
    readme = (ROOT / "examples/README.md").read_text()
    line = re.search(rf"`(?:pip install ([^`]+) && )?python examples/{example}\b", readme)
    assert line, f"examples/README.md doesn't say how to run {example}"
    installed = _brought_by("tokenwire[all]", "pip", *(line[1] or "").split())
    hidden = [
        module
        for module, owners in _distributions().items()
        if installed.isdisjoint(map(canonicalize_name, owners))
        and module not in sys.stdlib_module_names
    ]
    return [sys.executable, "-c", _RUN_WITHOUT, " ".join(hidden), ROOT / "examples" / example]


@cache
def _brought_by(*wanted):
    seen, waiting = set(), list(map(Requirement, wanted))
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += _needs(name, extra)
    return {name for name, _ in seen}


def _needs(name, extra):
    if name == "tokenwire":
        lines = _PROJECT["optional-dependencies"][extra] if extra else _PROJECT["dependencies"]
    else:
        try:
            lines = requires(name) or []
        except PackageNotFoundError:  # CUDA's libraries, beside a torch for CPUs
            lines = []
    needs = map(Requirement, lines)
    return [each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})]
