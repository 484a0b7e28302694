# Each target sets up what it needs in $(VENV), so any of them works in a fresh clone.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test lint test-all test-gpu bench
.NOTPARALLEL:

# Compile a sentence encoder, search with it, and check it against ONNX Runtime.
demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 2 -m "not heavy and not gpu"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The slow tests that `test` leaves out. pytest exits with 5 when it selects none.
test-all: $(VENV)/.installed-test-all
	$(BIN)/pytest -n 2 -m "heavy and not gpu" || [ $$? -eq 5 ]

# It uses $(PYTHON) as it is and installs nothing, so it needs no network. docs/gpu.md lists what
# that Python must have. The benchmark runs even if a test has failed.
test-gpu: export PYTHONPATH := $(CURDIR)/src
test-gpu: export OMP_NUM_THREADS := 1
test-gpu:
	$(PYTHON) -m pytest -q -n auto --maxprocesses 16 -m gpu tests/cuda; tests=$$?; \
	$(PYTHON) -m benchmarks.gpu $(ARGS) && exit $$tests

# For example: make bench ARGS="resnet50 minilm --json results.json"
bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.peers $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Test against the oldest Triton and PyTorch that the project supports.
$(VENV)/.installed-test-all: PINS := triton==3.6.0 torch==2.13.0

# One stamp per extra. OpenVINO pulls in a usage reporter, and works without it.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	$(BIN)/python -m pip uninstall --quiet --quiet --yes openvino-telemetry
	touch $@
