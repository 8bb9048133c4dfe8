# Each target sets up what it needs in $(VENV). The machine needs only Python and Rust.
PYTHON ?= python3
VENV ?= .venv
# The GPU backends to build, as in `make test FEATURES=cuda,vulkan`.
FEATURES =
# What `make bench` measures, as in `make bench FEATURES=cuda DEVICE=cuda`.
DEVICE = cpu
# The wheels for `make card-kit`, if they are built already: burnish, burnish-cuda and burnish-vulkan.
WHEELS =
# What `make machine-code` counts, if not everything.
PROGRAMS =
# More arguments for pytest, as in `make test PYTEST_ARGS=--cov`.
PYTEST_ARGS =

# Packages are installed without bytecode, which each process of the tests would then compile anew.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/bin:$(PATH)
RUN := $(VENV)/bin/python
INSTALL := $(RUN) -m pip install --quiet --no-compile
# Some tests take a thousand times as long as most, so an idle worker takes over from a busy one.
PYTEST := $(RUN) -m pytest -q -n auto --dist worksteal

BUILD_ARGS := $(if $(FEATURES),--config-settings maturin.build-args='--features "$(FEATURES)"')
COMMA := ,
CUDA := $(findstring cuda,$(FEATURES))
ON_CPU := $(filter cpu,$(DEVICE))
BENCH := $(VENV)/.group-bench$(if $(CUDA),-cuda)
# This follows the other groups, so that it completes the CUDA release that PyTorch has pinned.
INSTALL_NVRTC := $(if $(CUDA),$(INSTALL) --group cuda)

.PHONY: demo test test-rust test-quick bench machine-code docs lint lint-python lint-rust format
.PHONY: build core capi packages header stubs card-kit card-kit-rehearsal
.PRECIOUS: $(VENV)/.group-%

demo: core $(VENV)/.group-demo
	$(INSTALL_NVRTC)
	$(RUN) examples/mnist.py

test: core capi test-rust $(VENV)/.group-test
	$(INSTALL_NVRTC)
	$(PYTEST) $(PYTEST_ARGS)

# With the same profile and features, it shares the core's dependencies. The core and the CPU's
# kernels are built again for their tests, which are not worth optimising.
test-rust:
	cargo test --release --locked --quiet --lib --package burnish-ir --package burnish-core \
		--package burnish-cpu --config profile.release.package.burnish-cpu.opt-level=0 \
		--config profile.release.package.burnish-core.opt-level=0 \
		$(if $(FEATURES),--features "$(addprefix burnish-core/,$(subst $(COMMA), ,$(FEATURES)))")

test-quick: core $(VENV)/.group-test
	$(PYTEST) --quick $(PYTEST_ARGS)

bench: core $(if $(ON_CPU),capi) $(BENCH)
	$(INSTALL_NVRTC)
	$(RUN) $(if $(ON_CPU),bench/wide.py,bench/run.py --device $(DEVICE))
	$(RUN) bench/fit.py --device $(DEVICE)
	$(RUN) bench/jit_costs.py

# It needs FEATURES=cuda, but no card.
machine-code: core $(VENV)/.group-machine-code
	$(INSTALL_NVRTC)
	$(RUN) bench/machine_code.py $(if $(PROGRAMS),--only $(PROGRAMS))

# The reference is read from the package, so this needs a build.
docs: core $(VENV)/.group-docs
	$(RUN) -m mkdocs build --strict

lint: lint-python lint-rust

lint-python: core $(VENV)/.group-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(RUN) -m mypy.stubtest burnish._core

# Some code exists only in a build with no GPU, so clippy always sees that build too.
lint-rust:
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- --deny warnings
ifneq ($(FEATURES),)
	cargo clippy --locked --all-targets --workspace --features "$(FEATURES)" -- --deny warnings
endif

format: $(VENV)/.group-lint
	$(RUN) -m ruff check --fix-only
	$(RUN) -m ruff format
	cargo fmt --all

build: core
	$(INSTALL_NVRTC)

# An optimised build, installed so that edits to the Python code take effect at once.
core: $(VENV)/.group-build
	@echo "Building the Rust core. The first time, this takes some minutes."
	$(INSTALL) --no-build-isolation --editable . $(BUILD_ARGS)

# The C library for the tests. With the same features, it shares the core's build.
capi:
	cargo build --release --locked --package burnish-capi $(if $(FEATURES),--features "$(FEATURES)")
	mkdir -p build/capi/lib build/capi/include
	ln -sf "$(abspath $(or $(CARGO_TARGET_DIR),target))"/release/libburnish.* build/capi/lib
	cp rust/capi/include/burnish.h build/capi/include

# All that the checks install, so that they can then run side by side.
packages: $(addprefix $(VENV)/.group-,build lint docs test machine-code)
	$(INSTALL_NVRTC)

header:
	cbindgen --quiet --config rust/capi/cbindgen.toml --output rust/capi/include/burnish.h \
		rust/capi/src/lib.rs

stubs: core $(VENV)/.group-lint
	$(RUN) rust/python/stubs.py
	$(RUN) -m ruff format --quiet python

card-kit: $(VENV)/.group-build
	$(if $(WHEELS),,./build.sh cuda vulkan)
	PYTHON="$(RUN)" kit/assemble.sh "$(or $(WHEELS),dist)" build/card-kit

card-kit-rehearsal: card-kit
	kit/rehearse.sh build/card-kit

$(VENV)/.group-%: pyproject.toml | $(VENV)/.ready
	$(INSTALL) --group $*
	@touch $@

$(VENV)/.ready:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	@touch $@
