PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test check lint

# Runs the quickstart on an embedded Ray of its own, and stops that afterwards.
demo: $(VENV)/.lab
	@export RAYKERNELS_HOME="$$(mktemp -d)"; \
	trap '$(BIN)/raykernels down --cluster embedded --force; rm -rf "$$RAYKERNELS_HOME"' EXIT; \
	$(BIN)/raykernels up --cluster embedded && $(BIN)/raykernels run --cluster embedded notebooks/quickstart.ipynb

test: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python tests/support/confine.py $(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

# The linters, and every test that needs no cluster.
check: lint
	$(MAKE) test ARGS="tests/unit tests/simulation tests/compat/test_stored.py tests/compat/test_surface.py"

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@# An optional checker that costs each process which imports jsonschema several seconds. The tests start dozens.
	$(if $(filter test,$*),$(BIN)/python -m pip uninstall --quiet --yes rfc3987-syntax)
	@touch $@
