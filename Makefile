PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-full test-oldest lint bench soak dist check-install

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch==2.13.0 --editable '.[dev]'
	touch $@

# ARGS goes to the command: make demo ARGS=photos/, make bench ARGS='throughput --quick'
demo: $(INSTALLED)
	$(BIN)/python examples/train_images.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-full: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup --full $(ARGS)

OLDEST := .venv-oldest/bin
CORE_TESTS := $(addprefix tests/,loader transport order resume faults pipeline device)

$(OLDEST)/pytest:
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST)/python -m pip install --quiet torch==2.6.0 --editable . datasets hypothesis pytest-timeout pytest-xdist torchdata

test-oldest: $(OLDEST)/pytest
	$(OLDEST)/pytest -n 2 $(or $(ARGS),$(CORE_TESTS))

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m bench $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python tests/soak/run_soak.py $(ARGS)

# The wheel is built from the source archive, so that a stale build/ cannot leak into it.
dist: $(INSTALLED)
	$(BIN)/python -m build

check-install: dist
	PYTHON=$(PYTHON) tests/install/check_install.sh
