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
OLDEST ?= $(abspath runs/oldest)
# The Python of the machine that `make wheels` gathers for.
WHEELS_PYTHON ?= 3.12
# For `make cuda`, as `python -m benchmarks.cuda --help` lists them.
ARGS ?=

.PHONY: setup demo test test-slow test-oldest oldest-packages lint bench wheels cuda cuda-rehearsal cuda-packages

setup: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	sh tools/install_torch.sh $(BIN)/python '$(TORCH)' '$(TORCH_INDEX)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/rankwise demo

test: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'slow or real_data'

$(OLDEST)/bin/python:
	@command -v micromamba >/dev/null || { echo "make test-oldest takes Python 3.10 and torch 2.8.0 from conda-forge" \
		"with micromamba. Install that, or name an environment that has both: OLDEST=/its/folder" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(OLDEST) --channel conda-forge python=3.10 pytorch-cpu=2.8.0 pip

oldest-packages: $(OLDEST)/bin/python
	$(OLDEST)/bin/python -m pip install --quiet . pytest pytest-timeout

test-oldest: setup oldest-packages
	RANKWISE_OLDEST_ENVIRONMENT=$(OLDEST) $(BIN)/python -m pytest -m slow tests/project/test_oldest.py
	$(OLDEST)/bin/python -m pytest $(foreach name,accelerate boxed fingerprint losses sliding_window swin transforms, \
		$(shell find tests -name test_$(name).py))

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(NNUNET)/.installed:
	test -x $(NNUNET)/bin/python || $(PYTHON) -m venv $(NNUNET)
	sh tools/install_torch.sh $(NNUNET)/bin/python '$(TORCH)' '$(TORCH_INDEX)' nnunetv2==2.8.1
	touch $@

bench: setup $(PEERS)
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ROWS)

# All that `make cuda` needs but torch, numpy, scipy, matplotlib, pillow and tensorboard, which are too large to carry.
DOWNLOAD = $(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: --python-version $(WHEELS_PYTHON) \
	$(patsubst %,--platform manylinux%_x86_64,_2_28 _2_17 2014)
wheels:
	rm -rf wheels
	$(DOWNLOAD) --no-deps 'monai>=1.6.2,<1.7' 'pytorch-ignite>=0.5.5'
	$(DOWNLOAD) nibabel fire jsonschema einops 'filelock>=4.1' isal psutil pyyaml tqdm \
		pytest pytest-timeout tomli exceptiongroup
	rm wheels/numpy-*
	du -sh wheels

ifeq ($(wildcard wheels/*.whl),)
cuda-packages: setup
CUDA_PYTHON := $(BIN)/python
else
cuda-packages:
	@$(PYTHON) -c 'import torch, numpy, scipy, matplotlib, PIL, tensorboard' || { echo "With wheels/, make cuda takes" \
		"that package from $(PYTHON). Add its wheel, set PYTHON, or remove wheels/ to use .venv." >&2; exit 1; }
	rm -rf runs/wheels
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-cache-dir --target runs/wheels wheels/*.whl
CUDA_PYTHON := PYTHONPATH='$(CURDIR)/bundles:$(CURDIR)/tools:$(CURDIR)/runs/wheels'$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
endif

cuda: cuda-packages
	$(CUDA_PYTHON) -m benchmarks.cuda $(ARGS)

cuda-rehearsal: cuda-packages
	$(CUDA_PYTHON) -m benchmarks.cuda --rehearse $(ARGS)
