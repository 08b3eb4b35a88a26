# Each target sets up .venv first. PYTHON picks the interpreter: 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet

.PHONY: study test lint parity reference

study: $(VENV)/.core
	$(VENV)/bin/vpo study --out=runs/study

test: $(VENV)/.test
	$(VENV)/bin/pytest -q -n 2 --dist=loadfile --no-loadscope-reorder

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

reference: $(VENV)/.core
	$(VENV)/bin/python docs/make_reference.py > docs/reference.md

# Adds torch, without which the tests that compare with transformers are skipped.
parity: $(VENV)/.test
	$(PIP) -e '.[parity]'

$(VENV)/.core: setup.cfg
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(PIP) -e '.[test]'
	touch $@
