PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test test-all

demo: .venv/.installed
	$(BIN)/gazeops demo

test: .venv/.installed .venv/.test-tools build/yunet.onnx
	$(BIN)/ruff check --extend-exclude build .
	$(BIN)/ruff format --check --exclude build .
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n auto --dist loadgroup $(MORE_TESTS)

test-all: MORE_TESTS := --thorough
test-all: test

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip

# Building against the venv's own torch saves downloading a second one, and makes rebuilds incremental.
.venv/.installed: pyproject.toml setup.py $(shell find csrc -type f) | $(BIN)/pip
	$(BIN)/pip install "setuptools>=77" "torch>=2.10" ninja
	$(BIN)/pip install --no-build-isolation -e .
	touch $@

.venv/.test-tools: pyproject.toml | .venv/.installed
	$(BIN)/pip install --group test
	touch $@

build/yunet.onnx: | .venv/.installed
	$(BIN)/python -m tests.detector_file
