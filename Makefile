PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-integration bench-peer lint

demo: $(VENV)/.installed
	$(BIN)/python -m examples.refund.demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n auto

test-integration: $(VENV)/.installed-test $(VENV)/.installed-integration
	$(BIN)/python -m pytest tests/integration

bench-peer: $(VENV)/.installed
	$(BIN)/python -m benchmarks.peer

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
