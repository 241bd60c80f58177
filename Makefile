# Every target installs its own dependencies, in .venv.

PYTHON ?= python3
OUT ?= runs

BIN := .venv/bin
PYTEST := PATH="$$PATH:$(CURDIR)/.venv-weed/bin" $(BIN)/pytest
PIP_INSTALL := $(BIN)/pip install --quiet -c constraints.txt --config-settings editable_mode=strict

# A strict editable install links each file, so it must be redone when the list of files changes.
FILE_LIST_CHECKSUM := $(shell find algorithms orchestrator search_spaces -type f ! -name '*.pyc' | sort | cksum | tr ' ' -)
# Stamp files: INSTALLED for the package, and DEVELOP for its development dependencies.
INSTALLED := .venv/installed-$(FILE_LIST_CHECKSUM)
DEVELOP := .venv/developing

.PHONY: quickstart install test test-durability test-slow test-cluster weed triton lint seal bench

quickstart: $(INSTALLED)
	$(BIN)/offsweep sweep quickstart --out $(OUT)

install: $(INSTALLED)

test: $(INSTALLED) $(DEVELOP)
	$(PYTEST) -n 2 --dist loadfile

# Kill-and-resume, corrupt stores, and a short fault-injection run with test-cluster's requirements.
test-durability: $(INSTALLED) $(DEVELOP)
	$(PYTEST) -m durability -rs

test-slow: $(INSTALLED) $(DEVELOP)
	$(PYTEST) -m slow -s

# Needs root, sshd, rsync and iproute2, and `weed` on PATH or from `make weed`.
test-cluster: $(INSTALLED) $(DEVELOP)
	$(PYTEST) -m cluster -rs

# Installs SeaweedFS, which the tests use as an S3 server.
weed: .venv-weed/bin/weed

.venv-weed/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-weed -c conda-forge seaweedfs=4.18

# Installs Triton beside .venv, so that the tests can interpret and compile the GPU kernel on a CPU.
triton: .venv-triton

.venv-triton: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.7.1

lint: $(INSTALLED) $(DEVELOP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p offsweep
	$(BIN)/lint-imports --no-cache

# Records the built-in stages' source fingerprints in registry.json, if the golden-value tests pass.
seal: $(INSTALLED) $(DEVELOP)
	$(BIN)/pytest -q tests/orchestrator/planning/test_golden.py -k golden_values
	$(BIN)/python -m offsweep.planning.seal

# TD3_BC, JAX_CORL, CORL, CQL, EDAC and REBRAC are paths of those projects' checkouts, and D4RL_FILE
# is the path of a D4RL HDF5 file. A comparison without its paths is skipped.
bench: $(INSTALLED) .venv-d3rlpy/installed .venv-rliable/installed $(if $(JAX_CORL)$(REBRAC),.venv-jax/installed)
	$(BIN)/python -m benchmarks.parity --dataset "$(D4RL_FILE)" --corl "$(CORL)" --cql "$(CQL)" \
		--edac "$(EDAC)" --rebrac "$(REBRAC)" --jax .venv-jax/bin/python
	$(BIN)/python -m benchmarks.update --d3rlpy .venv-d3rlpy/bin/python --td3-bc "$(TD3_BC)" \
		--jax-corl "$(JAX_CORL)" --jax .venv-jax/bin/python
	$(BIN)/python -m benchmarks.baselines --d3rlpy .venv-d3rlpy/bin/python --corl "$(CORL)"
	$(BIN)/python -m benchmarks.modules
	$(BIN)/python -m benchmarks.stages
	$(BIN)/python -m benchmarks.all_stages
	$(BIN)/python -m benchmarks.analyses
	$(BIN)/python -m benchmarks.gpu --jax-corl "$(JAX_CORL)" --jax .venv-jax/bin/python
	$(BIN)/python -m benchmarks.precision build/benchmarks/precision
	$(BIN)/python -m benchmarks.halving build/benchmarks/halving
	$(BIN)/python -m benchmarks.continuation
	$(BIN)/python -m benchmarks.evaluation
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.dispatch
	$(BIN)/python -m benchmarks.quickstart
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.data
	$(BIN)/python -m benchmarks.many_files
	$(BIN)/python -m benchmarks.report --rliable .venv-rliable/bin/python

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) -e .
	rm -f .venv/installed-*
	touch $@

$(DEVELOP): pyproject.toml constraints.txt | $(INSTALLED)
	$(PIP_INSTALL) -e '.[dev,robotics,video,hub,aws]'
	touch $@

# d3rlpy pins an older Gymnasium, so it has its own virtual environment, with the same torch.
.venv-d3rlpy/installed:
	$(PYTHON) -m venv .venv-d3rlpy
	.venv-d3rlpy/bin/pip install --quiet $$(grep '^torch==' constraints.txt) d3rlpy==2.8.1
	touch $@

.venv-jax/installed:
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/pip install --quiet jax==0.10.2 flax optax pydantic omegaconf tqdm
	touch $@

# rliable.library, which has rliable's bootstrap, cannot be imported with pandas 3.
.venv-rliable/installed:
	$(PYTHON) -m venv .venv-rliable
	.venv-rliable/bin/pip install --quiet rliable==1.2.0 'pandas<3'
	touch $@
