PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
TORCH_VENV ?= .venv-torch
CUDA_VENV ?= .venv-cuda

.PHONY: demo test test-slow test-browser test-firefox test-torch test-cuda lint types format benchmarks

demo: $(READY)
	$(BIN)/python examples/plan_and_measure.py

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m 'not slow'

# Searches held to brute force, and the rest of the random cases.
test-slow: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m slow

# The report in a real browser: Chromium or Chrome on PATH, or the one that CHROMIUM names.
test-browser: $(VENV)/.installed-browser
	$(BIN)/python -m pytest -q tests/browser

# A core set of those in a stock Firefox: firefox-esr or firefox on PATH, or the one that FIREFOX names.
FIREFOX ?= $(shell command -v firefox-esr || command -v firefox || echo firefox)
test-firefox: $(VENV)/.installed-browser
	FIREFOX='$(FIREFOX)' $(BIN)/python -m pytest -q tests/browser -m firefox

# PyTorch models, in an environment of their own: the other tests must pass without torch.
test-torch: $(TORCH_VENV)/.installed
	$(TORCH_VENV)/bin/python -m pytest -q tests/torch

# Scripts on the dry GPU. They need Linux, gcc and PyTorch's CUDA build (6 GB), but no GPU.
test-cuda: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python -m pytest -q tests/cuda

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow package-dir, so it gets a copy laid out as the package installs.
types: $(READY)
	@stage=$$(mktemp -d) && trap 'rm -rf $$stage' EXIT && \
	cp -r planner $$stage/liverange && cp -r ir frontends $$stage/liverange/ && \
	MYPYPATH=$$stage $(BIN)/mypy -p liverange

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(VENV)/.installed-browser: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[browser]'
	touch $@

$(TORCH_VENV)/.installed: pyproject.toml tests/torch/requirements.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
	-e '.[torch]' -r tests/torch/requirements.txt
	touch $@

$(CUDA_VENV)/.installed: pyproject.toml tests/cuda/requirements.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
	-e '.[dry-run]' -r tests/cuda/requirements.txt
	touch $@

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	touch $@

# The benchmarks need torch and the peers, so they have an environment of their own. To run some,
# or with options: make benchmarks BENCHMARKS="orders packing" orders_ARGS="--seeds 1"
BENCHMARKS ?= pytorch_peaks onnxruntime_heap onnxruntime_process shapes orders packing \
	shrink scale cold_start warm large_training tracing layouts report calculator
BENCHMARK_VENV ?= .venv-benchmarks

benchmarks: $(BENCHMARK_VENV)/.installed
	@failed=; $(foreach name,$(BENCHMARKS), \
	printf '\n## %s\n\n' $(name); \
	$(BENCHMARK_VENV)/bin/python benchmarks/$(name).py $($(name)_ARGS) || failed="$$failed $(name)";) \
	test -z "$$failed" || { echo "Failed:$$failed" >&2; exit 1; }

$(BENCHMARK_VENV)/.installed: pyproject.toml benchmarks/requirements.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
	-e . -r benchmarks/requirements.txt
	touch $@
