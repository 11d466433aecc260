VERSION := $(shell cat .python-version)
# The first of these that is the project's version. `make PYTHON=path` names another.
PYTHON ?= $(shell for name in python$(VERSION) python3 python; do \
	$$name -c 'import sys; assert sys.version.startswith("$(VERSION)."); print(sys.executable)' \
	2>/dev/null && break; done)
python = $(or $(PYTHON),$(error Python $(VERSION) is needed, and was not found. Install it, or give \
	its path: make PYTHON=/path/to/python$(VERSION)))
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-long lint installation calibration benchmark

demo: $(VENV)/installed
	$(BIN)/python examples/growth.py

test: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses auto -m "not slow and not long"

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses auto -m "slow and not long"

test-long: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses auto -m long

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

installation:
	.ci/installation "$(python)"

calibration: $(VENV)/installed
	$(BIN)/python examples/calibration/run.py

benchmark: $(VENV)/installed $(VENV)-peers/installed
	$(BIN)/python examples/benchmarks/run.py --peers $(VENV)-peers/bin/python

$(VENV)/installed: pyproject.toml .python-version
	"$(python)" -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)-peers/installed: examples/benchmarks/requirements.txt .python-version
	"$(python)" -m venv --clear $(VENV)-peers
	$(VENV)-peers/bin/python -m pip install --quiet --requirement $<
	touch $@
