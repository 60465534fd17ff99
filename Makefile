PYTHON ?= python3
BIN := .venv/bin
# Python compiles and caches only what is imported, which is far less than pip would compile.
INSTALL := $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmarks

demo: .venv/.demo-installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.dev-installed
	$(BIN)/python -m benchmarks.pgd_speed
	$(BIN)/python -m benchmarks.pgd_evaluation
	$(BIN)/python -m benchmarks.pgd_memory
	$(BIN)/python -m benchmarks.autoattack_speed
	$(BIN)/python -m benchmarks.attack_strength
	$(BIN)/python -m benchmarks.masked_models
	$(BIN)/python -m benchmarks.lotos_cost
	$(BIN)/python -m benchmarks.lotos_transfer --sweep
	$(BIN)/python -m benchmarks.ensemble_cost
	$(BIN)/python -m benchmarks.ensemble_comparison
	$(BIN)/python -m benchmarks.soft_cost
	$(BIN)/python -m benchmarks.soft_dials
	$(BIN)/python -m benchmarks.group_cost
	$(BIN)/python -m benchmarks.equivariance_study
	$(BIN)/python -m benchmarks.geometric_verdicts
	$(BIN)/python -m benchmarks.geometric_speed
	$(BIN)/python -m benchmarks.geometric_memory

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[examples]"
	touch $@

# torchattacks pins an old `requests` that it never imports, so it comes without its dependencies.
.venv/.dev-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	$(INSTALL) --no-deps "torchattacks>=3.5.1"
	touch $@
