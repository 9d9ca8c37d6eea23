# Each target sets up what it needs in a virtual environment, at the versions in constraints.txt.
PYTHON ?= python3
ENV ?= CartPole-v1
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: train test test-slow lint benchmark constraints

train: .venv/has-base
	$(BIN)/jppo train $(ENV) $(ARGS)

test: .venv/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m slow $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-benchmark .venv-rejax/has-rejax
	$(BIN)/python -m benchmarks.throughput $(ARGS)

# Pin what is installed now. A local build's suffix, such as torch's +cpu, is left off.
constraints: .venv/has-test .venv/has-lint .venv/has-benchmark
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable . $(JAX)
	@touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]" $(JAX)
	@touch $@

# Rejax needs an older gymnax, and so an environment of its own, with the same JAX.
.venv-rejax/has-rejax: benchmarks/rejax-requirements.txt constraints.txt
	$(PYTHON) -m venv .venv-rejax
	grep -E '^(jax|jaxlib|flax|optax)==' constraints.txt > .venv-rejax/constraints.txt
	.venv-rejax/bin/python -m pip install --quiet -c .venv-rejax/constraints.txt -r $< $(JAX)
	@touch $@
