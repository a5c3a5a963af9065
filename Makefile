PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint reference docs benchmark gpu-check test-lowest

demo: $(VENV)/.installed
	$(BIN)/fl-lightning demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Writes docs/api/ from the code. A test fails until this has been run after a change.
reference: $(VENV)/.installed-dev
	$(BIN)/python docs/_site/reference.py

# In an environment of its own, which needs no torch.
docs: .venv-docs/.installed
	PATH="$(CURDIR)/.venv-docs/bin:$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict

.venv-docs/.installed: docs/_site/requirements.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet -r $<
	touch $@

benchmark: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu-check: $(VENV)/.installed-pfl
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

# The tests with the oldest version that pyproject.toml allows of each dependency.
test-lowest: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --clear --python $(PYTHON) .venv-lowest
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct -e ".[dev]"
	.venv-lowest/bin/pytest -q -n 2 --dist worksteal

$(VENV)/.installed-pfl: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/peers.py pfl
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ $(VENV)/.installed
