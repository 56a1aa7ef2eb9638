PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PIP := $(BIN)/python -m pip install --quiet
BASE := bridge-1.6.5-mcore-0.16.1

stacks = $(patsubst stacks/%.txt,%,$(wildcard stacks/$(1)*.txt))
pins = $(shell grep == stacks/$(1).txt)
pins_beyond_base = $(filter-out $(call pins,$(BASE)),$(call pins,$(1)))
pytest = PYTHONPATH=$(VENV)/stacks/$(1) $(BIN)/python -m pytest -q --stack=$(1)

# A suite is a set of tests and a stack. The longest come first.
QUICK := all@$(BASE) core@$(BASE) bridge@bridge-1.6.5-mcore-0.18.2 guard@$(BASE) \
	deepspeed@deepspeed-0.14.2
MATRIX := $(filter-out $(QUICK) bridge@$(BASE), \
	$(addprefix layouts@,$(call stacks,bridge-)) \
	$(addprefix swift@,$(call stacks,swift-)) \
	$(addprefix bridge@,$(call stacks,bridge-1.6.5-)) \
	$(addprefix core@,$(call stacks,bridge-1.6.5-) $(call stacks,mcore-)) \
	guard-layouts@$(BASE) \
	$(addprefix guard@,$(call stacks,bridge-1.6.5-) $(call stacks,mcore-)) \
	$(addprefix cpu@,$(call stacks,te-)) \
	$(addprefix gemma4@,$(call stacks,transformers-)) \
	$(addprefix deepspeed@,$(call stacks,deepspeed-)))
TWO_AT_A_TIME = $(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync
# Made first, or make would put off each suite that waits for its stack and lose the order.
folders = $(sort $(foreach suite,$(1),$(VENV)/stacks/$(lastword $(subst @, ,$(suite)))))

.PHONY: demo test matrix matrix-rest lint bench sweep clean
.SECONDARY:

demo: $(READY)
	@$(BIN)/python -m benchmarks.demo

test: $(call folders,$(QUICK))
	@$(TWO_AT_A_TIME) $(QUICK)

matrix: test matrix-rest

matrix-rest: $(call folders,$(MATRIX))
	@$(TWO_AT_A_TIME) $(MATRIX)

all@%: $(VENV)/stacks/%
	$(call pytest,$*)

bridge@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/patches/mcore_bridge tests/patches/test_*.py \
		tests/cpu/test_against_transformers.py

layouts@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/matrix

swift@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/ms_swift

core@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/patches/megatron_core

guard@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/guard

guard-layouts@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/guard/matrix

cpu@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/cpu/test_kernels.py tests/cpu/test_attention.py tests/cpu/test_models.py

gemma4@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/patches/gemma4

deepspeed@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/patches/deepspeed

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/stacks/deepspeed-0.14.2
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python -m benchmarks.check_cost
	$(BIN)/python benchmarks/guard.py
	PYTHONPATH=$< $(BIN)/python benchmarks/ulysses_grad_norm.py

# Each later stack runs only the cases that the earlier ones could not.
sweep: $(addprefix $(VENV)/stacks/,$(BASE) transformers-5.12.1 bridge-1.6.5-mcore-0.19.2)
	rm -f build/sweep.json
	for stack in $^; do PYTHONPATH=$$stack $(BIN)/python -m benchmarks.sweep build/sweep.json || exit; done
	$(BIN)/python -m benchmarks.sweep build/sweep.json --markdown

clean:
	rm -rf $(VENV) build dist *.egg-info

# torch comes first, so that nothing pulls in another build of it.
$(READY): setup.py stacks/common.txt stacks/$(BASE).txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --constraint stacks/$(BASE).txt torch
	$(PIP) --constraint stacks/$(BASE).txt --editable '.[cpu,dev]'
	cp mcore_gradfix/launch/mcore_gradfix.pth $(VENV)/lib/python*/site-packages/
	touch $@

# Any other stack is a folder with the releases that it pins, to be put ahead on the path.
# megatron-core declares Python 3.12 from 0.17 on, and DeepSpeed has no wheels.
$(VENV)/stacks/%: HOW := --ignore-requires-python --python-version 3.12 --only-binary=:all:
$(VENV)/stacks/deepspeed-%: HOW := --no-build-isolation
$(VENV)/stacks/swift-%: HOW :=
$(VENV)/stacks/%: stacks/%.txt | $(READY)
	rm -rf $@ $@.partial
	DS_ACCELERATOR=cpu $(PIP) --no-deps $(HOW) --target $@.partial $(call pins_beyond_base,$*)
	mv $@.partial $@

$(VENV)/stacks/$(BASE): | $(READY)
	mkdir -p $@
