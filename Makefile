PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo demo-huggingface test lint baselines

demo: $(VENV)/.installed-examples
	$(BIN)/python -m pytest examples --ignore=examples/huggingface --gpu-budget

demo-huggingface: $(VENV)/.installed-huggingface
	$(BIN)/python -m pytest examples/huggingface --gpu-budget

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests -n 2 --dist worksteal -o asyncio_default_fixture_loop_scope=function

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

baselines: $(VENV)/.installed-huggingface
	$(BIN)/python -m pytest examples --update-baselines --gpu-budget-prune

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
