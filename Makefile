PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
LIBRARIES := .venv-libraries/bin
LIBRARIES_INSTALLED := .venv-libraries/.installed

.PHONY: install demo test test-full test-oldest test-newest test-gpu lint bench soak dist check-install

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
	$(MAKE) test-oldest
	$(MAKE) test-newest

# The core on the oldest and on the newest Python and libraries. The oldest has the frameworks and Ray too.
CORE := resume faults cache loader scheduling pipeline diagnosis monitor combined device engine state sampling \
	transport compat files stream uneven
WITHOUT_EXTRAS := $(foreach name,accelerate lightning ray transformers,--ignore=tests/compat/test_compat_$(name).py)
OLDEST_VERSION := 3.10
NEWEST_VERSION := 3.15
OLDEST_PYTHON ?= python$(OLDEST_VERSION)
NEWEST_PYTHON ?= python$(NEWEST_VERSION)
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))

.venv-oldest/bin/python: END := OLDEST
.venv-newest/bin/python: END := NEWEST
.venv-oldest/bin/python .venv-newest/bin/python: %/bin/python:
	@if $($(END)_PYTHON) -c '' 2>/dev/null; then \
		$($(END)_PYTHON) -m venv $*; \
	elif [ -n '$(CONDA)' ] && [ '$(origin $(END)_PYTHON)' = file ]; then \
		$(CONDA) create --quiet --yes --prefix '$(CURDIR)/$*' --override-channels --channel conda-forge \
			python=$($(END)_VERSION) pip; \
	else \
		echo 'Cannot run $($(END)_PYTHON). Put it on PATH, name it with $(END)_PYTHON=, or install micromamba.' >&2; \
		exit 1; \
	fi

.venv-oldest/.installed: EXTRAS := ,accelerate,lightning,ray
.venv-oldest/.installed .venv-newest/.installed: .venv-%/.installed: pyproject.toml constraints-%.txt | .venv-%/bin/python
	.venv-$*/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --prefer-binary \
		--constraint constraints-$*.txt --editable '.[dev-core$(EXTRAS)]'
	touch $@

# The oldest transformers needs Python 3.11 and Accelerate 1.3, so the tests that import it run in .venv,
# with the oldest frameworks in front of those that are installed there.
OLDEST_FRAMEWORKS := .venv-oldest/frameworks
WITHOUT_TRANSFORMERS := --ignore-glob='*transformers*' --ignore-glob='*/test_framework*'

$(OLDEST_FRAMEWORKS)/.installed: constraints-oldest.txt | $(INSTALLED) .venv-oldest/.installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) accelerate==1.3.0 \
		$(shell grep -oE '^(lightning|pytorch-lightning|transformers)==[0-9.]+' $<)
	touch $@

test-oldest: .venv-oldest/.installed $(OLDEST_FRAMEWORKS)/.installed
	$(MAKE) $(IN_PARALLEL) pytest-remote pytest-integrations $(CORE:%=pytest-%) \
		PYTEST=".venv-oldest/bin/pytest $(WITHOUT_TRANSFORMERS)"
	PYTHONPATH='$(CURDIR)/$(OLDEST_FRAMEWORKS)' $(MAKE) $(IN_PARALLEL) pytest-integrations pytest-compat

test-newest: .venv-newest/.installed
	$(MAKE) $(IN_PARALLEL) $(CORE:%=pytest-%) PYTEST='.venv-newest/bin/pytest $(WITHOUT_EXTRAS)'

# A GPU machine may have its own Python and torch: make test-gpu GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python

test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(INSTALLED))
	$(GPU_PYTHON) tests/device/run_on_gpu.py $(ARGS)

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
