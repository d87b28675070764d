PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
LIBRARIES := .venv-libraries/bin
LIBRARIES_INSTALLED := .venv-libraries/.installed

.PHONY: install demo test test-full test-oldest lint bench soak dist check-install

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch==2.13.0 --editable '.[dev]'
	touch $@

# The other libraries have a virtualenv of their own, since torchvision needs a newer torch, and that takes 6 GB.
$(LIBRARIES)/python:
	$(PYTHON) -m venv .venv-libraries

$(LIBRARIES_INSTALLED): pyproject.toml constraints-libraries.txt | $(LIBRARIES)/python
	$(LIBRARIES)/python -m pip install --quiet --constraint constraints-libraries.txt \
		torch==2.14.1 torchvision==0.29.1 --editable '.[dev-libraries]'
	touch $@

# ARGS goes to the command: make demo ARGS=photos/, make bench ARGS='throughput --quick'
demo: $(INSTALLED)
	$(BIN)/python examples/train_images.py $(ARGS)

# Each folder has a process of its own: one that has imported every framework is three times as slow to fork.
SLOWEST := resume remote faults integrations libraries loader
FOLDERS := $(SLOWEST) $(filter-out $(SLOWEST),$(sort $(patsubst tests/%/,%,$(dir $(wildcard tests/*/test_*.py)))))
PYTEST := $(BIN)/pytest
IN_PARALLEL := --no-print-directory --jobs=3 --keep-going --output-sync

pytest-%:
	$(PYTEST) -q tests/$* $(ARGS)

pytest-libraries: PYTEST := $(LIBRARIES)/pytest

test: $(INSTALLED) $(LIBRARIES_INSTALLED)
	$(MAKE) $(IN_PARALLEL) $(FOLDERS:%=pytest-%)

test-full: $(INSTALLED) $(LIBRARIES_INSTALLED)
	$(MAKE) $(IN_PARALLEL) $(FOLDERS:%=pytest-%) ARGS='--full $(ARGS)'

OLDEST := .venv-oldest/bin
CORE := resume faults loader combined device engine state sampling pipeline transport

$(OLDEST)/pytest:
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST)/python -m pip install --quiet torch==2.6.0 --editable . datasets hypothesis pillow pytest-timeout torchdata

test-oldest: $(OLDEST)/pytest
	$(MAKE) $(IN_PARALLEL) $(CORE:%=pytest-%) PYTEST=$(OLDEST)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED) $(LIBRARIES_INSTALLED)
	$(BIN)/python -m bench $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python tests/soak/run_soak.py $(ARGS)

# The wheel is built from the source archive, so that a stale build/ cannot leak into it.
dist: $(INSTALLED)
	$(BIN)/python -m build

check-install: dist
	PYTHON=$(PYTHON) tests/install/check_install.sh
