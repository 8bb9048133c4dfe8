# Each target sets up what it needs in $(VENV). The machine needs only Python and Rust.
PYTHON ?= python3
VENV ?= .venv

export PATH := $(abspath $(VENV))/bin:$(PATH)
RUN := $(VENV)/bin/python

.PHONY: demo test bench lint format build
.PRECIOUS: $(VENV)/.group-%

demo: build $(VENV)/.group-demo
	$(RUN) examples/mnist.py

test: build $(VENV)/.group-test
	$(RUN) -m pytest -q

bench: build $(VENV)/.group-bench
	$(RUN) bench/run.py

lint: build $(VENV)/.group-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(RUN) -m mypy.stubtest burnish._core
	cargo fmt --check
	cargo clippy --locked --all-targets -- --deny warnings

format: $(VENV)/.group-lint
	$(RUN) -m ruff check --fix-only
	$(RUN) -m ruff format
	cargo fmt

# An optimised build, installed so that edits to the Python code take effect at once.
build: $(VENV)/.group-build
	@echo "Building the Rust core. The first time, this takes some minutes."
	$(RUN) -m pip install --quiet --no-build-isolation --editable .

$(VENV)/.group-%: pyproject.toml | $(VENV)/.ready
	$(RUN) -m pip install --quiet --group $*
	@touch $@

$(VENV)/.ready:
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet "pip>=25.1"
	@touch $@
