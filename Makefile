PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test

demo: .venv/.installed
	$(BIN)/gazeops demo

# torch.compile's cache of backward graphs would not notice that an op's backward has changed.
test: .venv/.installed .venv/.test-tools build/yunet.onnx
	$(BIN)/ruff check --extend-exclude build .
	$(BIN)/ruff format --check --exclude build .
	OMP_WAIT_POLICY=PASSIVE TORCHINDUCTOR_AUTOGRAD_CACHE=0 $(BIN)/pytest -n auto --dist loadgroup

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
