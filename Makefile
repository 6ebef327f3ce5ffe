BIN := .venv/bin
UV := $(shell command -v uv || echo .venv-uv/bin/uv)
GSM8K_DIR ?= $(realpath ../shared/data/gsm8k)
ifneq ($(GSM8K_DIR),)
export GSM8K_DIR
endif

.PHONY: setup kvcached pack sweep reproduce nightly test test-long lint pins fuzz bench cell-map results

setup: .venv/installed

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml requirements.txt | $(UV)
	test -x $(BIN)/python || $(UV) venv --python ">=3.11,<3.14" .venv
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --requirement requirements.txt --editable .
	touch $@

# Builds against the CUDA toolkit and the installed torch.
kvcached: setup
	$(UV) pip install --quiet --python $(BIN)/python setuptools wheel
	$(UV) pip install --quiet --python $(BIN)/python --constraint requirements.txt --no-build-isolation-package kvcached --editable '.[kvcached]'

pack: setup
	$(BIN)/python -m scripts.pack $(ARGS)

sweep: setup
	$(BIN)/kvharness sweep $(ARGS)

reproduce: setup
	$(BIN)/kvharness reproduce $(or $(ARGS),kernel-block-size)

nightly: setup
	$(BIN)/kvharness nightly $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

.venv-llama/bin/llama-server:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-llama --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'

test-long: setup .venv-llama/bin/llama-server
	$(BIN)/pytest -m "long or install" $(ARGS)

pins: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra vllm --extra ray --extra slurm --extra dev --no-annotate --no-header -o requirements.txt

fuzz: setup
	$(BIN)/kvharness verify --config-dir benchmarks/conf experiment=fuzz name=fuzz $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

cell-map: setup
	$(BIN)/python -m benchmarks cell-map $(ARGS)

results: setup
	$(BIN)/python -m benchmarks.results
