PYTHON ?= python3
# The variable lets pyenv find it, and means nothing elsewhere.
PYTHON_3_12 ?= PYENV_VERSION=3.12 python3.12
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
	$(addprefix peft@,$(call stacks,peft-)) \
	$(addprefix gemma4@,$(call stacks,transformers-)) \
	$(addprefix deepspeed@,$(call stacks,deepspeed-)))
# megatron-core is meant for Python 3.12 from 0.17 on, so the newest stacks run on it too.
ON_3_12 := all@$(BASE) bridge@bridge-1.6.5-mcore-0.19.2 core@mcore-0.21.0 deepspeed@deepspeed-0.20.3
# Which cases of the layout matrix run on stacks other than the first, by marker. Empty means all.
LAYOUTS ?=
BENCHMARKS := correctness training cost peers sweep
TWO_AT_A_TIME = $(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync
# Made first, or make would put off each suite that waits for its stack and lose the order.
folders = $(sort $(foreach suite,$(1),$(VENV)/stacks/$(lastword $(subst @, ,$(suite)))))

.PHONY: demo test test-3.12 matrix matrix-rest lint bench sweep docs clean
.SECONDARY:

demo: $(READY)
	@$(BIN)/python -m benchmarks.demo

test: $(call folders,$(QUICK))
	@$(TWO_AT_A_TIME) $(QUICK)

test-3.12:
	@$(MAKE) --no-print-directory test QUICK='$(ON_3_12)' VENV=$(VENV)/3.12 PYTHON='$(PYTHON_3_12)'

matrix: test matrix-rest

matrix-rest: $(call folders,$(MATRIX))
	@$(TWO_AT_A_TIME) $(MATRIX)

all@%: $(VENV)/stacks/%
	$(call pytest,$*)

bridge@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/patches/mcore_bridge tests/patches/test_*.py \
		tests/cpu/test_against_transformers.py

layouts@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/matrix $(if $(filter-out $(BASE),$*),-m '$(LAYOUTS)')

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

peft@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/patches/megatron_core/test_peft_megatron_lora.py

gemma4@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/patches/gemma4

deepspeed@%: $(VENV)/stacks/%
	$(call pytest,$*) tests/patches/deepspeed

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# One at a time, since some are timed. Each saves its figures in benchmarks/results.
bench:
	@$(MAKE) --no-print-directory --jobs=1 $(addprefix bench-,$(BENCHMARKS)) docs

bench-%: $(READY)
	PYTHONPATH=$(AHEAD) $(BIN)/python -m benchmarks.$*

bench-correctness: $(call folders,$(foreach s,bridge mcore te transformers deepspeed,$(call stacks,$(s)-)))
bench-cost: $(VENV)/stacks/deepspeed-0.14.2
bench-peers: AHEAD := $(VENV)/stacks/traincheck-0.2.0
bench-peers: $(VENV)/stacks/traincheck-0.2.0
bench-sweep: $(call folders,$(BASE) transformers-5.12.1 bridge-1.6.5-mcore-0.19.2)

sweep: bench-sweep
	@$(MAKE) --no-print-directory docs

docs: $(READY)
	$(BIN)/python -m tools.docs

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
$(VENV)/stacks/traincheck-%: HOW :=
$(VENV)/stacks/%: stacks/%.txt | $(READY)
	rm -rf $@ $@.partial
	DS_ACCELERATOR=cpu $(PIP) --no-deps $(HOW) --target $@.partial $(call pins_beyond_base,$*)
	mv $@.partial $@

$(VENV)/stacks/$(BASE): | $(READY)
	mkdir -p $@
