# Needs only Python 3.11 or later and make. Everything else is installed into .venv on first use.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Tests mostly wait on Kafka and MongoDB, so more of them run at once than there are cores.
JOBS ?= 4
PYTEST := $(BIN)/pytest -n $(JOBS) --durations 15

# Tests start hundreds of processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help install demo lint test test-slow test-sharded test-containers test-versions bench chaos soak states api lock

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-14s %s\n", $$1, $$2}' Makefile

install: $(INSTALLED) ## Create .venv with the pinned dependencies

demo: $(INSTALLED) ## Run 1,000 orders on a real Kafka and MongoDB, and kill a replica midway
	$(BIN)/headrace demo $(ARGS)

lint: $(INSTALLED) ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint ## Lint, then test against a real Kafka, MongoDB and Chromium
	$(BIN)/python -m tests.support.browser
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED) ## Run the tests that take too long for CI
	$(PYTEST) -m slow --timeout 1800 $(ARGS)

test-sharded: $(INSTALLED) ## Run the integration suite through mongos, on two shards
	$(BIN)/python -m tests.support.browser
	$(BIN)/python -m tests.sharded -n $(JOBS) $(ARGS)

test-versions: $(INSTALLED) ## Run that suite on other versions; ONLY=oldest, mongodb-7.0, mongodb-8.0 or python picks one
	$(BIN)/python -m tests.support.browser
	$(BIN)/python -m tests.versions $(addprefix --only ,$(ONLY)) -n $(JOBS) $(ARGS)

test-containers: $(INSTALLED) ## Build the images and run them under podman; needs root on Debian
	$(BIN)/python -m tests.containers $(ARGS)

bench: $(INSTALLED) ## Measure speed and memory beside the plain pattern
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(INSTALLED) ## Inject faults into a three-node cluster under load
	$(BIN)/python -m tests.chaos $(ARGS)

soak: $(INSTALLED) ## Check for leaks over twenty minutes at half the top rate
	$(BIN)/python -m tests.chaos.soak $(ARGS)

states: $(INSTALLED) ## Redraw docs/states.md from the table of transitions
	$(BIN)/python docs/draw_states.py

api: $(INSTALLED) ## Rewrite docs/api.md from the public names
	$(BIN)/python docs/write_api.py

lock: | $(BIN)/python ## Refresh requirements.txt from pyproject.toml; ARGS=--upgrade takes newer versions
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.txt $(ARGS) pyproject.toml

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headrace needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

# pip does the installing because it obeys the mirror and certificate settings that users already have.
$(INSTALLED): requirements.txt pyproject.toml | $(BIN)/python
	@echo "Installing the dependencies into .venv"
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement requirements.txt --editable .
	@touch $@
