PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin
# Python compiles and caches only what is imported, which is far less than pip would compile.
INSTALL := $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

# conftest.py puts the long files first.
WORKERS ?= 2
PYTEST := pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder
QUICK := -m "not slow" --hypothesis-profile=quick
# The simulated device changes torch for good, so it gets a process of its own.
PYTEST_SIM := pytest tests/devices --device=sim -o cache_dir=.pytest_cache/sim

# Name another Python to use it as it is, with nothing installed.
GPU_PYTHON ?= $(BIN)/python
# What a GPU does, put in by hand on the CPU.
EMULATED := $(wildcard tests/core/test_precision.py tests/callbacks/test_replicas.py tests/*/test_tf32.py)

# Each dependency at its floor in pyproject.toml, with the torchvision and pytorch-lightning that go with them.
FLOORS := $(shell sed -n '/^dependencies/,/^]/p; /^vision/p' pyproject.toml | grep -oE '[a-z0-9]+>=[0-9.]+')
PINS := $(subst >=,==,$(FLOORS) pytorch-$(filter lightning%,$(FLOORS)))
OLDEST ?= build/oldest

.PHONY: demo test test-quick test-sim test-all test-full test-sim-full test-gpu test-install test-oldest lint docs benchmarks

demo: .venv/.demo-installed
	$(BIN)/python examples/demo.py

# The jobs that use one core run in turn beside the suite, whose workers then have both cores to the end.
test: .venv/.dev-installed
	$(MAKE) --no-print-directory -j2 test-quick lint test-sim

test-quick: .venv/.dev-installed
	$(BIN)/$(PYTEST) $(QUICK)

test-sim: .venv/.dev-installed
	$(BIN)/$(PYTEST_SIM) $(QUICK)

test-all: lint
	$(MAKE) --no-print-directory -j2 test-full test-sim-full

test-full: .venv/.dev-installed
	$(BIN)/$(PYTEST)

test-sim-full: .venv/.dev-installed
	$(BIN)/$(PYTEST_SIM)

test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/.dev-installed)
	@$(GPU_PYTHON) -m pytest -rfEs -n auto --maxprocesses 4 --dist worksteal tests/devices $(EMULATED) --device=auto

# The same tests of installing, with every dependency fetched into a new environment.
test-install: .venv/.dev-installed
	FRESH_INSTALL=1 $(BIN)/pytest tests/project/test_install.py

# The tests of `make test`, on the lowest Python and the lowest dependencies that pyproject.toml allows.
test-oldest:
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --no-compile -e ".[dev]" $(PINS)
	$(OLDEST)/bin/python -m pip install --no-deps "torchattacks>=3.5.1"
	$(OLDEST)/bin/$(PYTEST) $(QUICK)
	$(OLDEST)/bin/$(PYTEST_SIM) $(QUICK)

docs: .venv/.dev-installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.dev-installed
	$(BIN)/python -m benchmarks.pgd_speed
	$(BIN)/python -m benchmarks.pgd_evaluation
	$(BIN)/python -m benchmarks.pgd_memory
	$(BIN)/python -m benchmarks.following_cost
	$(BIN)/python -m benchmarks.against_release
	$(BIN)/python -m benchmarks.autoattack_speed
	$(BIN)/python -m benchmarks.attack_strength
	$(BIN)/python -m benchmarks.masked_models
	$(BIN)/python -m benchmarks.segmentation
	$(BIN)/python -m benchmarks.segmentation_memory
	$(BIN)/python -m benchmarks.recipes
	$(BIN)/python -m benchmarks.recipe_speed
	$(BIN)/python -m benchmarks.lotos_cost
	$(BIN)/python -m benchmarks.lotos_transfer
	$(BIN)/python -m benchmarks.ensemble_cost
	$(BIN)/python -m benchmarks.ensemble_comparison
	$(BIN)/python -m benchmarks.ensemble_equal_time
	$(BIN)/python -m benchmarks.soft_cost
	$(BIN)/python -m benchmarks.soft_finetuning --model resnet18
	$(BIN)/python -m benchmarks.soft_finetuning --model dinov2
	$(BIN)/python -m benchmarks.group_cost
	$(BIN)/python -m benchmarks.equivariance_study
	$(BIN)/python -m benchmarks.exact_symmetry
	$(BIN)/python -m benchmarks.geometric_verdicts
	$(BIN)/python -m benchmarks.geometric_speed
	$(BIN)/python -m benchmarks.geometric_memory
	$(BIN)/python -m benchmarks.pretrained_audit
	$(BIN)/python -m benchmarks.help_speed
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.gpu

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
