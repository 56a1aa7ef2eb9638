PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo test lint bench clean test-base test-0.18.2 test-0.21.0

demo: $(READY)
	@$(BIN)/python benchmarks/demo.py

# Two runs at a time: a case mostly waits for its slowest rank.
test: $(READY) $(VENV)/megatron-core-0.18.2 $(VENV)/megatron-core-0.21.0
	@$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync test-base test-0.18.2 test-0.21.0

test-base: $(READY)
	$(PYTEST) --megatron-core=0.16.1

test-0.18.2: $(VENV)/megatron-core-0.18.2
	PYTHONPATH=$< $(PYTEST) --megatron-core=0.18.2 tests/patches tests/cpu/test_against_transformers.py

# The release that has upstream's fixes. mcore-bridge does not support it.
test-0.21.0: $(VENV)/megatron-core-0.21.0
	PYTHONPATH=$< $(PYTEST) --megatron-core=0.21.0 tests/patches/megatron_core

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python benchmarks/startup.py

clean:
	rm -rf $(VENV) build dist *.egg-info

# torch comes first, so that nothing pulls in another build of it.
$(READY): setup.py stacks/cpu.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --constraint stacks/cpu.txt torch
	$(PIP) --constraint stacks/cpu.txt --editable '.[cpu,dev]'
	touch $@

# Another release goes in a folder of its own, to be put ahead on the path. Those from 0.17 on
# declare Python 3.12, but run on 3.11.
$(VENV)/megatron-core-%: | $(READY)
	rm -rf $@.partial
	$(PIP) --no-deps --ignore-requires-python --python-version 3.12 --only-binary=:all: \
		--target $@.partial megatron-core==$*
	mv $@.partial $@
