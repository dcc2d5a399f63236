PYTHON ?= python3
IMAGE ?= localhost/cryobench:test
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

export AWS_EC2_METADATA_DISABLED := true
export DVC_NO_ANALYTICS := 1

.PHONY: demo test test-fast test-slow test-gpu test-image lint docs site install constraints demo-remote compiled

demo: $(INSTALLED)
	$(BIN)/cryobench demo

test: compiled
	$(PYTEST)

# The tests that need no training, server, browser, LaTeX or network.
test-fast: compiled
	$(PYTEST) --fast

# The tests start many processes, which would each compile the source if they may not save it.
compiled: $(INSTALLED)
	$(BIN)/python -m compileall -q src components pipelines

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu -rP tests/gpu

# Build the image with buildah, as root, and run the pipeline's containers in it.
test-image: $(INSTALLED)
	docker/build-with-buildah.sh $(IMAGE) $(BUILDAH_FLAGS)
	CRYOBENCH_IMAGE=$(IMAGE) $(BIN)/pytest -m image

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Write docs/reference/ from the source, and then build the site.
docs: $(INSTALLED)
	$(BIN)/python scripts/reference.py
	$(MAKE) site

# Build site/index.html from the pages as they are. A broken link is an error.
site: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

install: $(INSTALLED)

# Regenerate the data that data.dvc pins into the local DVC remote, for `dvc pull`.
demo-remote: $(INSTALLED)
	$(BIN)/python scripts/demo_remote.py .dvc/demo-remote

$(INSTALLED): pyproject.toml constraints.txt
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "cryobench needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python scripts/install.py
	touch $@

# Pin what is installed in the environment now.
constraints:
	{ echo '# The tested version of every dependency. Written by `make constraints`.'; \
	  $(BIN)/python -m pip freeze --all --exclude-editable --exclude pip; } > constraints.txt
