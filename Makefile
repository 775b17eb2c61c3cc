PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
# The tests share a few cores, on which OpenMP's idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: run test test-quick pytest pytest-quick lint redis gpu-check gpu

# Flags go in ARGS: make run ARGS="--model Qwen/Qwen3-0.6B"
run: .venv/has-all redis
	$(BIN)/tokenwire up $(ARGS)

# Lint runs beside the tests. `test-quick` runs those that start no server or worker.
test test-quick: .venv/has-dev
	@$(MAKE) --no-print-directory --jobs 2 lint py$@

pytest: .venv/has-dev redis tests/npm/node_modules/.package-lock.json
	$(PYTEST) --numprocesses 3 $(ARGS)

pytest-quick: .venv/has-dev
	$(PYTEST) --numprocesses 2 --quick $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Proves the CUDA path and records its speed (docs/gpu.md). ARGS=--cpu rehearses it.
gpu-check: $(if $(filter --cpu,$(ARGS)),,gpu) .venv/has-dev redis
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# Before gigabytes are installed for nothing.
gpu:
	@nvidia-smi --list-gpus 2>/dev/null || { echo "gpu-check needs a GPU, and nvidia-smi finds none. To rehearse it on a CPU: make gpu-check ARGS=--cpu" >&2; exit 1; }

redis: .venv/has-all
	@sh scripts/get-redis.sh .venv

.venv/has-all: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "Python 3.11 to 3.14 is needed: make PYTHON=python3.14")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@sh scripts/get-torch.sh .venv
	$(INSTALL) --editable '.[all]'
	@touch $@

.venv/has-dev: .venv/has-all
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps trl  # only for the chat templates that it ships
# For the tests of the CUDA kernels. Off the path, or torch would load it into every CPU worker.
	-[ "$$(uname -s)" != Linux ] || $(INSTALL) --no-deps --upgrade --target .venv/triton triton
	@touch $@

# npm writes this file last. Without it, the tests that need these packages are skipped.
tests/npm/node_modules/.package-lock.json: tests/npm/package.json
	@rm -f $@
	-command -v npm >/dev/null && cd tests/npm && npm install --no-audit --no-fund
