PYTHON ?= python3
TORCH ?= torch==2.13.0
# Left empty, tools/install_torch.sh chooses by the machine. Example: https://download.pytorch.org/whl/cu126
TORCH_INDEX ?=
BIN := .venv/bin
# The benchmarks to run, as `python -m benchmarks --help` lists them. Left empty, all.
ROWS ?=
NNUNET := runs/nnunet
ifndef RANKWISE_NNUNET_PYTHON
export RANKWISE_NNUNET_PYTHON := $(abspath $(NNUNET))/bin/python
PEERS := $(NNUNET)/.installed
endif

.PHONY: setup demo test test-slow lint bench cuda has-gpu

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

$(NNUNET)/.installed:
	test -x $(NNUNET)/bin/python || $(PYTHON) -m venv $(NNUNET)
	sh tools/install_torch.sh $(NNUNET)/bin/python '$(TORCH)' '$(TORCH_INDEX)'
	$(NNUNET)/bin/python -m pip install --quiet $(if $(TORCH_INDEX),--extra-index-url '$(TORCH_INDEX)') '$(TORCH)' nnunetv2==2.8.1
	touch $@

bench: setup $(PEERS)
	$(BIN)/python -m benchmarks $(ROWS)

has-gpu: setup
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make cuda needs a GPU that torch can use.')"

cuda: has-gpu $(PEERS)
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python -m benchmarks gpu
