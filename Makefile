# Each target installs what it needs into .venv. See docs/development.md.
# mcore_gradfix/rigs/suites.py says which tests run on which stacks.

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BENCHMARKS := correctness training cost record verdicts sweep generated commands deepspeed heads

.PHONY: demo lint docs setup test matrix xtuner latest bench sweep clean

demo: $(READY)
	@$(BIN)/python -m benchmarks.demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(READY)
	$(BIN)/python -m tools.docs

# `test` is what CI runs, `setup` only installs for that, and `matrix` is every test on every stack.
setup test matrix: $(READY)
	@$(BIN)/python -m tools.suites $@ $(ARGUMENTS)

# One suite on one stack, as in `make core@mcore-0.21.0`.
ONE_SUITE := $(foreach goal,$(MAKECMDGOALS),$(if $(findstring @,$(goal)),$(goal)))
$(ONE_SUITE): $(READY)
	@$(BIN)/python -m tools.suites $@ -- $(ARGUMENTS)

xtuner: $(READY)
	@$(BIN)/python -m tools.suites xtuner@xtuner --ahead $(or $(XTUNER),$(error set XTUNER to a checkout))

latest: $(READY)
	@$(BIN)/python -m tools.latest $(ARGUMENTS)

# One at a time, since some are timed. Each saves its own figures, so the others go on if it fails.
bench:
	@$(MAKE) --jobs=1 --keep-going $(addprefix bench-,$(BENCHMARKS)) docs

bench-%: $(READY)
	$(BIN)/python -m benchmarks.$* $(ARGUMENTS)

sweep: bench-sweep
	@$(MAKE) docs

clean:
	rm -rf .venv build dist *.egg-info

# The base stack.
$(READY): setup.py mcore_gradfix/launch/mcore_gradfix.pth $(wildcard stacks/*.txt) | $(BIN)/mcore-gradfix
	@$(BIN)/python -m stacks.install

# Our package alone, which is enough to install the rest.
$(BIN)/mcore-gradfix:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint stacks/common.txt --editable .
