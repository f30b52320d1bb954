PYTHON ?= python3
TORCH ?= torch==2.13.0
# Left empty, tools/install_torch.sh chooses by the machine. Example: https://download.pytorch.org/whl/cu126
TORCH_INDEX ?=
BIN := .venv/bin

.PHONY: setup demo test test-slow lint

setup: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	sh tools/install_torch.sh $(BIN)/python '$(TORCH)' '$(TORCH_INDEX)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/rankwise demo

test: setup
	$(BIN)/python -m pytest -n 2

test-slow: setup
	$(BIN)/python -m pytest -n 2 -m 'slow or real_data'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
