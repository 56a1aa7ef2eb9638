PYTHON ?= python3
# The variable lets pyenv find it, and means nothing elsewhere.
PYTHON_3_12 ?= PYENV_VERSION=3.12 python3.12
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PIP := -m pip install --quiet
BASE := bridge-1.6.5-mcore-0.16.1
PTH := mcore_gradfix/launch/mcore_gradfix.pth
UV = $(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --constraint stacks/$(BASE).txt

stacks = $(patsubst stacks/%.txt,%,$(wildcard stacks/$(1)*.txt))
pins = $(shell grep == stacks/$(1).txt)
pins_beyond_base = $(filter-out $(call pins,$(BASE)),$(call pins,$(1)))
# megatron-core installs only on Python 3.12 from 0.17 on, so those stacks have their own.
venv_of = $(VENV)$(if $(shell grep 'Needs Python 3.12' stacks/$(1).txt),/3.12)
pytest = PYTHONPATH=$(AHEAD)$(VENV)/stacks/$* $(call venv_of,$*)/bin/python -m pytest -q \
	--stack=$* $(if $(and $(PART),$(filter $@,$(WHOLE) $(SPOT))),$(if $(filter $@,$(SPOT)),--spot) $($(PART)),--full)

# A suite is a set of tests and a stack. The longest come first.
WHOLE := bridge@$(BASE) layouts@$(BASE) core@$(BASE) main@$(BASE) swift@swift-4.6.0 \
	megatron-bridge@megatron-bridge-0.6.2 \
	deepspeed@deepspeed-0.14.2 guard-layouts@$(BASE) gemma4@transformers-5.12.1
# Of these, `make test` runs only the tests that are marked `spot`, or marked for their stack.
SPOT := core@mcore-0.21.0 core@bridge-1.6.5-mcore-0.19.2 bridge@bridge-1.6.5-mcore-0.19.2 \
	$(addprefix layouts@,$(filter-out $(BASE),$(call stacks,bridge-))) \
	deepspeed-faults@deepspeed-0.17.6 deepspeed-faults@deepspeed-0.18.5 deepspeed@deepspeed-0.20.4 \
	peft@peft-0.22.0 check@check-bridge-1.3.0 swift-losses@swift-4.5.2
# On these, tests that take an unpatched ordinary job to be right cannot pass.
FAULTY_DEEPSPEED := $(call stacks,deepspeed-0.17) $(call stacks,deepspeed-0.18)
# And of these, none.
OTHERS := $(filter-out $(WHOLE) $(SPOT), \
	$(addprefix bridge@,$(call stacks,bridge-1.6.5-)) \
	$(addprefix core@,$(call stacks,mcore-) $(call stacks,bridge-1.6.5-)) \
	$(addprefix megatron-bridge@,$(call stacks,megatron-bridge-)) \
	$(addprefix verl@,$(call stacks,verl-)) \
	$(addprefix deepspeed@,$(filter-out $(FAULTY_DEEPSPEED),$(call stacks,deepspeed-))) \
	$(addprefix deepspeed-faults@,$(FAULTY_DEEPSPEED)) \
	$(addprefix cpu@,$(call stacks,te-)) \
	$(addprefix check@,$(call stacks,check-) bridge-1.8.0-mcore-0.21.0) \
	$(addprefix swift-losses@,$(filter-out swift-4.6.0,$(call stacks,swift-))) \
	$(addprefix swift-check@,swift-4.4.0-bridge-1.6.3 swift-4.6.0-mcore-0.19.2) \
	$(addprefix peft@,$(call stacks,peft-)))
# pytest's options for each PART of a suite.
quick :=
rest := --rest
BENCHMARKS := correctness training cost peers record verdicts sweep generated commands deepspeed
TWO_AT_A_TIME = $(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync
folders = $(sort $(foreach suite,$(1),$(VENV)/stacks/$(lastword $(subst @, ,$(suite)))))

.PHONY: setup demo test matrix matrix-rest xtuner lint bench sweep docs clean deepspeed-releases
.SECONDARY:
.SECONDEXPANSION:

# Done first, or make would put off each suite that waits for its stack and lose the order.
setup:
	@$(TWO_AT_A_TIME) --silent $(READY) $(VENV)/3.12/.ready $(call folders,$(WHOLE) $(SPOT))

demo: $(READY)
	@$(BIN)/python -m benchmarks.demo

test: setup
	@$(TWO_AT_A_TIME) PART=quick $(WHOLE) $(SPOT)

matrix: test
	@$(MAKE) --no-print-directory matrix-rest

matrix-rest: setup
	@$(TWO_AT_A_TIME) --silent $(call folders,$(OTHERS))
	@$(TWO_AT_A_TIME) PART=rest $(SPOT) $(WHOLE) $(OTHERS)
	@$(MAKE) --no-print-directory bench-deepspeed ARGUMENTS=--no-save

WHOLE_MODELS := tests/cpu/test_against_transformers.py tests/cpu/test_models.py

main@%: $(VENV)/stacks/%
	$(pytest) --ignore=tests/patches $(addprefix --ignore=,$(WHOLE_MODELS))

bridge@%: $(VENV)/stacks/%
	$(pytest) tests/patches/mcore_bridge tests/patches/test_*.py $(WHOLE_MODELS)

# No other suite runs on the older releases of mcore-bridge.
layouts@%: $(VENV)/stacks/%
	$(pytest) tests/matrix $(if $(filter bridge-1.6.5-%,$*),,tests/patches/mcore_bridge/test_catalogue.py)

core@%: $(VENV)/stacks/%
	$(pytest) tests/patches/megatron_core tests/frameworks/test_megatron.py tests/guard

guard-layouts@%: $(VENV)/stacks/%
	$(pytest) tests/guard/matrix

swift@%: $(VENV)/stacks/%
	$(pytest) tests/ms_swift tests/patches/ms_swift

swift-losses@%: $(VENV)/stacks/%
	$(pytest) tests/patches/ms_swift

swift-check@%: $(VENV)/stacks/%
	$(pytest) tests/ms_swift/test_check_command.py

megatron-bridge@%: $(VENV)/stacks/%
	$(pytest) tests/patches/megatron_bridge

verl@%: $(VENV)/stacks/%
	$(pytest) tests/patches/verl tests/verl

cpu@%: $(VENV)/stacks/%
	$(pytest) tests/cpu/test_kernels.py tests/cpu/test_attention.py tests/cpu/test_models.py \
		tests/patches/megatron_core/test_catalogue.py tests/patches/test_gathered_norm_grad.py

check@%: $(VENV)/stacks/%
	$(pytest) tests/check/test_other_releases.py

peft@%: $(VENV)/stacks/%
	$(pytest) tests/patches/megatron_core/test_peft_megatron_lora.py

gemma4@%: $(VENV)/stacks/%
	$(pytest) tests/patches/gemma4

deepspeed@%: $(VENV)/stacks/%
	$(pytest) tests/patches/deepspeed tests/frameworks/test_deepspeed.py tests/record/test_deepspeed.py tests/record/test_trainer.py \
		tests/cpu/test_run_on_cpu.py tests/benchmarks/test_generated.py

deepspeed-faults@%: $(VENV)/stacks/%
	$(pytest) $(addprefix tests/patches/deepspeed/test_,catalogue.py every_setting.py running_jobs.py stops.py) \
		tests/guard/test_deepspeed.py tests/check/test_deepspeed.py

# XTuner v1 is not on PyPI.
xtuner: xtuner@xtuner
xtuner@%: AHEAD = $(or $(XTUNER),$(error name a checkout of XTuner: make xtuner XTUNER=FOLDER)):
xtuner@%: $(VENV)/stacks/%
	$(pytest) tests/patches/xtuner

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# One at a time, since some are timed. Each saves its figures in benchmarks/results, so one that
# fails does not cost the hours of the others.
bench:
	@$(MAKE) --no-print-directory --jobs=1 --keep-going $(addprefix bench-,$(BENCHMARKS)) docs

bench-%: $(READY)
	$(BIN)/python -m benchmarks.$* $(ARGUMENTS)

bench-correctness bench-peers: $(call folders,$(foreach s,bridge mcore te transformers swift megatron-bridge verl deepspeed,$(call stacks,$(s)-)))
bench-peers: $(call folders,traincheck-0.2.0 msprobe-26.2.0 peers-3.12)
bench-cost: $(call folders,deepspeed-0.14.2 deepspeed-0.18.5 swift-4.6.0 megatron-bridge-0.6.2)
bench-deepspeed: | deepspeed-releases
deepspeed-releases: $(READY)
	@$(TWO_AT_A_TIME) --silent $$($(BIN)/python -m benchmarks.deepspeed --folders)
bench-record: $(VENV)/stacks/msprobe-26.2.0 $(VENV)/stacks/mcore-0.21.0
bench-commands: $(call folders,swift-4.4.0-bridge-1.6.3 swift-4.6.0-mcore-0.19.2)
bench-generated: setup
bench-sweep: $(call folders,$(BASE) transformers-5.12.1 bridge-1.6.5-mcore-0.19.2)

sweep: bench-sweep
	@$(MAKE) --no-print-directory docs

docs: $(READY)
	$(BIN)/python -m tools.docs

clean:
	rm -rf $(VENV) build dist *.egg-info

# pip takes torch, from wherever it is set up to find a CPU build. uv is quicker with the rest.
$(READY): setup.py $(PTH) stacks/common.txt stacks/$(BASE).txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) --no-compile --constraint stacks/$(BASE).txt torch uv
	$(UV) --compile-bytecode --editable '.[cpu,dev]'
	cp $(PTH) $(VENV)/lib/python*/site-packages/
	touch $@

COMPILE_WHAT_IS_IMPORTED := import sys, torch._dynamo; from mcore_gradfix import cpu, harness; \
	cpu.install(); sys.dont_write_bytecode = False; \
	cpu.preload(*harness.STACK, "datasets", "modelscope", "transformers.trainer", "matplotlib.pyplot")

# This one may get PyPI's torch, with gigabytes of CUDA, which uv unpacks in half of pip's time.
$(VENV)/3.12/.ready: setup.py $(PTH) stacks/common.txt stacks/$(BASE).txt
	$(PYTHON_3_12) -m venv $(@D)
	$(@D)/bin/python $(PIP) --constraint stacks/common.txt uv
	$(UV) --editable '.[cpu]' hypothesis matplotlib pytest
	cp $(PTH) $(@D)/lib/python*/site-packages/
	$(@D)/bin/python -c '$(COMPILE_WHAT_IS_IMPORTED)'
	touch $@

# Any other stack is a folder with the releases that it pins, to be put ahead on the path.
$(VENV)/stacks/deepspeed-%: HOW := --no-build-isolation
$(VENV)/stacks/%: stacks/%.txt | $$(call venv_of,$$*)/.ready
	rm -rf $@ $@.partial
	DS_ACCELERATOR=cpu $(call venv_of,$*)/bin/python $(PIP) --no-deps $(HOW) \
		--target $@.partial $(call pins_beyond_base,$*)
	mv $@.partial $@

$(VENV)/releases/deepspeed-%: | $(READY)
	rm -rf $@.partial
	DS_ACCELERATOR=cpu $(BIN)/python $(PIP) --no-deps --no-build-isolation --target $@.partial deepspeed==$*
	mv $@.partial $@

$(VENV)/stacks/$(BASE): | $(READY)
	mkdir -p $@
