PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV ?= .venv-cuda
CUDA_BIN := $(CUDA_VENV)/bin

PYTEST_FLAGS := -n 2 --dist worksteal -o asyncio_default_fixture_loop_scope=function

# The tests start hundreds of processes. Where Python is told to write no bytecode, each would compile every plugin again.
precompile = $(1)/python -m compileall -q pytest_gpubudget && \
	PYTHONDONTWRITEBYTECODE= $(1)/python -m pytest tests --collect-only -qqq $(PYTEST_FLAGS) \
	-o 'python_files=test_*.py every_module.py'

.PHONY: demo demo-huggingface test test-cuda lint baselines

demo: $(VENV)/.installed-examples
	$(BIN)/python -m pytest examples --ignore=examples/huggingface --gpu-budget

demo-huggingface: $(VENV)/.installed-huggingface
	$(BIN)/python -m pytest examples/huggingface --gpu-budget

test: $(VENV)/.installed-dev
	$(call precompile,$(BIN))
	$(BIN)/python -m pytest tests $(PYTEST_FLAGS)

# The virtual GPU is built first, so that a failure to build it is an error and not a skip.
test-cuda: $(CUDA_VENV)/.installed
	$(CUDA_BIN)/python -m tests.virtual_gpu
	$(call precompile,$(CUDA_BIN))
	$(CUDA_BIN)/python -m pytest tests/cuda $(PYTEST_FLAGS)
	CUDA_VISIBLE_DEVICES= $(CUDA_BIN)/python -m pytest tests/predict tests/tracking/test_internals.py $(PYTEST_FLAGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

baselines: $(VENV)/.installed-huggingface
	$(BIN)/python -m pytest examples --update-baselines --gpu-budget-prune

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

$(CUDA_BIN)/python:
	$(PYTHON) -m venv $(CUDA_VENV)

# Apart from the project, which cannot be built twice at once, so that it can go beside another install.
$(CUDA_VENV)/.torch: constraints-cuda.txt | $(CUDA_BIN)/python
	$(CUDA_BIN)/python -m pip install --quiet --constraint constraints-cuda.txt torch torchvision
	touch $@

$(CUDA_VENV)/.installed: pyproject.toml $(CUDA_VENV)/.torch
	$(CUDA_BIN)/python -m pip install --quiet --constraint constraints-cuda.txt --editable ".[dev]"
	touch $@
