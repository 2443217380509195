PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13
OLDEST := $(VENV)/oldest
NEWEST := $(VENV)/newest
# One level down, or Python would take the pyvenv.cfg above it for its own.
WINDOWS := $(VENV)/wine/python
CONFINED := $(BIN)/python tests/support/confine.py
FROM_HERE := RAYKERNELS_TEST_OTHER_PYTHON=$(abspath $(BIN))/python $(CONFINED)

.PHONY: demo test platforms test-oldest test-newest test-windows check lint extension check-extension

# Runs the quickstart on an embedded Ray of its own, and stops that afterwards.
demo: $(VENV)/.lab
	@export RAYKERNELS_HOME="$$(mktemp -d)"; \
	trap '$(BIN)/raykernels down --cluster embedded --force; rm -rf "$$RAYKERNELS_HOME"' EXIT; \
	$(BIN)/raykernels up --cluster embedded && $(BIN)/raykernels run --cluster embedded notebooks/quickstart.ipynb

test: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(CONFINED) $(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

# A short set from end to end, on the oldest Python and the oldest of every dependency. It needs Python 3.10.
test-oldest: $(OLDEST)/.made
	$(FROM_HERE) $(OLDEST)/bin/python -m pytest tests/platforms/test_oldest.py $(ARGS)

# Its cells, hibernation and checkpoints on the newest Python. It needs Python 3.13.
test-newest: $(NEWEST)/.made
	$(FROM_HERE) $(NEWEST)/bin/python -m pytest tests/platforms/test_oldest.py -k "hibernates or crashes" $(ARGS)

# Windows as a client. It needs Wine and micromamba.
test-windows: $(WINDOWS)/.made
	RAYKERNELS_TEST_WINDOWS=$(abspath $(WINDOWS)) $(CONFINED) $(BIN)/python -m pytest tests/platforms/test_windows.py $(ARGS)

# Those three. Their environments are made first, since each build rewrites raykernels.egg-info, which the tests read.
platforms: $(OLDEST)/.made $(NEWEST)/.made $(WINDOWS)/.made
	$(MAKE) --jobs 2 --keep-going --output-sync test-windows test-oldest test-newest

# The linters, and every test that needs no cluster.
check: lint
	$(MAKE) test ARGS="tests/unit tests/simulation tests/compat/test_stored.py tests/compat/test_surface.py"

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds labextension/prebuilt, which is committed. It needs Node 20.
extension: labextension/node_modules/.package-lock.json
	cd labextension && npm run --silent lint && npm run --silent build

# Fails if what is committed there was not built from the present source.
check-extension: extension
	git diff --exit-code --stat -- labextension/prebuilt
	test -z "$$(git ls-files --others labextension/prebuilt)"

labextension/node_modules/.package-lock.json: labextension/package-lock.json
	cd labextension && npm ci --ignore-scripts --no-audit --no-fund --silent

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

# uv does not read pip's settings. A folder of wheels that they name may hold a torch without CUDA.
WHEELS = $$($(BIN)/python -m pip config list | sed -n "s/.*\.find-links='\(.*\)'/--find-links=\1/p")

# Jupyter asks for jsonschema's optional checkers. One of them, rfc3987-syntax, compiles a grammar for seconds in each
# process that imports jsonschema, and nothing that we run uses it.
$(VENV)/.%: setup.py | $(BIN)/uv
	echo rfc3987-syntax | $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(WHEELS) \
		--excludes /dev/stdin --editable ".[$*]"
	@# An editable install leaves out the data files.
	@mkdir -p $(VENV)/share/jupyter/labextensions $(VENV)/etc/jupyter/jupyter_server_config.d
	@ln -sfn "$(CURDIR)/labextension/prebuilt" $(VENV)/share/jupyter/labextensions/raykernels
	@ln -sf "$(CURDIR)/labextension/raykernels.json" $(VENV)/etc/jupyter/jupyter_server_config.d
	@touch $@

$(OLDEST)/.made: setup.py | $(VENV)/.test
	$(BIN)/uv venv --quiet --clear --python $(OLDEST_PYTHON) $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --editable . "pytest>=8.3" "pytest-timeout>=2.3" "pytest-xdist>=3.6"
	@touch $@

$(NEWEST)/.made: setup.py | $(VENV)/.test
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) $(NEWEST)
	$(BIN)/uv pip install --quiet --python $(NEWEST) --editable . pytest pytest-timeout pytest-xdist
	@touch $@

# A Windows Python with our dependencies but Ray, which a client can do without.
$(WINDOWS)/.made: setup.py | $(VENV)/.test
	rm -rf $(WINDOWS)
	micromamba create --quiet --yes --prefix $(abspath $(WINDOWS)) --platform win-64 --channel conda-forge python=3.13
	echo ray | $(BIN)/uv pip install --quiet --python $(BIN)/python --python-platform windows --python-version 3.13 \
		--excludes /dev/stdin --target $(WINDOWS)/Lib/site-packages --requirements setup.py lightkube PyYAML
	@touch $@
