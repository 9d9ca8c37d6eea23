# Each target sets up what it needs in a virtual environment, at the versions in constraints/.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
ENV ?= CartPole-v1
BIN := .venv/bin
PIP := -m pip install --quiet
KERNEL := $(wildcard jppo/compile/kernels/*.cc jppo/compile/kernels/*.h)
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
QUICK := "not slow and not exhaustive"
NEWEST := tests/math tests/compile/kernels tests/released tests/runs/test_process.py
NEWEST += tests/ppo/test_collect.py tests/train/test_train.py
NEWEST += $(addprefix tests/hosted/workers/test_,pickling.py rollouts.py)
NEWEST += $(addprefix tests/compile/test_,lowering.py reuse.py)

.PHONY: train test test-quick test-slow test-extras test-newest test-exhaustive test-accelerator
.PHONY: lint docs snapshots constraints benchmark benchmark-setup benchmark-accelerator
.PHONY: benchmark-page

train: .venv/has-base
	$(BIN)/jppo train $(ENV) $(ARGS)

test: .venv/has-test
	$(BIN)/python $(PYTEST) -m $(QUICK) $(ARGS)

test-quick: .venv/has-test
	$(BIN)/python $(PYTEST) @tests/quick.txt $(ARGS)

test-slow: .venv/has-test
	$(BIN)/python $(PYTEST) -m "slow and not exhaustive" $(ARGS)

test-extras: .venv-extras/has-all
	.venv-extras/bin/python $(PYTEST) -m "not exhaustive" tests/extras $(ARGS)

test-newest: .venv-newest/has-quick
	.venv-newest/bin/python $(PYTEST) -m $(QUICK) $(NEWEST) $(ARGS)

test-exhaustive: .venv/has-test .venv-extras/has-all
	$(BIN)/python $(PYTEST) -m exhaustive $(ARGS)
	.venv-extras/bin/python $(PYTEST) -m exhaustive tests/extras $(ARGS)

test-accelerator: .venv/has-test
	$(BIN)/python -m pytest --accelerator -m $(QUICK) $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-docs
	$(BIN)/mkdocs build $(ARGS)

snapshots: .venv/has-test
	$(BIN)/python -m tests.test_snapshots

benchmark: .venv/has-benchmark .venv-rejax/has-peer
	$(BIN)/python -m benchmarks.throughput $(ARGS)

benchmark-setup: .venv/has-benchmark .venv-rejax/has-peer .venv-tianshou/has-peer
benchmark-setup: .venv-extras/has-all .venv-brax/has-peer

benchmark-accelerator: .venv/has-base .venv-rejax/has-peer
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

benchmark-page: .venv/has-base
	$(BIN)/python -m benchmarks.page

# Pin what is installed now. A local build's suffix, such as torch's +cpu, is left off.
# Keep ml_dtypes off 0.7.0, which adds 0.6 s to each of the many processes that import JAX.
constraints: .venv/has-test .venv/has-lint .venv/has-docs .venv/has-benchmark .venv-extras/has-all
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints/main.txt
	.venv-extras/bin/python -m pip freeze --exclude-editable > constraints/extras.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-base: $(KERNEL) pyproject.toml constraints/main.txt | $(BIN)/python
	$(BIN)/python $(PIP) -c constraints/main.txt --editable . $(JAX)
	@touch $@

.venv/has-%: $(KERNEL) pyproject.toml constraints/main.txt | $(BIN)/python
	$(BIN)/python $(PIP) -c constraints/main.txt --editable ".[$*]" $(JAX)
	@touch $@

# Every suite, and jax2onnx, which needs an older Orbax.
.venv-extras/has-all: pyproject.toml constraints/extras.txt
	$(PYTHON) -m venv .venv-extras
	.venv-extras/bin/python $(PIP) -c constraints/extras.txt --editable ".[test-extras]" $(JAX)
	@touch $@

# Nothing is pinned here, so that a release of JAX that breaks jppo shows at once.
.venv-newest/has-quick: $(KERNEL) pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python $(PIP) --upgrade --editable . jax flax optax chex equinox pytest pytest-xdist
	@touch $@

# Brax's PPO needs an older JAX.
.venv-brax/has-peer: benchmarks/brax-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) -r $< $(JAX)
	@touch $@

# Each other peer has its own environment, with the same JAX or torch. Rejax needs an older gymnax.
.venv-%/has-peer: benchmarks/%-requirements.txt constraints/main.txt
	$(PYTHON) -m venv $(@D)
	grep -E '^(jax|jaxlib|flax|optax|torch)==' constraints/main.txt > $(@D)/constraints.txt
	$(@D)/bin/python $(PIP) -c $(@D)/constraints.txt -r $< $(JAX)
	@touch $@
