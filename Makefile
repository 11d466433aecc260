PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint installation calibration benchmark

demo: $(VENV)/installed
	$(BIN)/python examples/growth.py

test: $(VENV)/installed
	$(BIN)/python -m pytest

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

installation:
	.ci/installation $(PYTHON)

calibration: $(VENV)/installed
	$(BIN)/python examples/calibration/run.py

benchmark: $(VENV)/installed $(VENV)-peers/installed
	$(BIN)/python examples/benchmarks/run.py --peers $(VENV)-peers/bin/python

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)-peers/installed: examples/benchmarks/requirements.txt
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/python -m pip install --quiet --requirement $<
	touch $@
