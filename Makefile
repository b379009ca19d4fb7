PYTHON ?= python$(shell cat .python-version)
EXTRAS ?=
BUNDLE ?=
ARGS ?=
JOBS ?= logical

BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

comma := ,
# One stamp for each set of extras, so that `make run` never waits for torch.
installed = .venv/installed-$(subst $(comma),+,$(or $(1),serve))
DEVELOPMENT := $(call installed,train$(comma)heic$(comma)hf$(comma)parquet$(comma)dev)

.PHONY: run install test lint load bench

run: install  ## Serve BUNDLE, or the shipped clothing model
	$(BIN)/oodguard serve $(BUNDLE) $(ARGS)

install: $(call installed,$(EXTRAS))  ## Install into .venv, with EXTRAS=train,cuda,heic,hf,parquet

# A file stays in one process, as its tests share servers and fitted bundles. JOBS=0 is serial.
test: $(DEVELOPMENT)  ## REAL_PHOTOS=DIR adds the tests on real photos
	@$(BIN)/python -m compileall -q service training  # else each server may compile them anew
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --maxprocesses=4 --dist=loadfile $(ARGS)

lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports

load: $(DEVELOPMENT)  ## A short load test against a server of its own, on loopback
	$(BIN)/python -m tests.load.run $(ARGS)

bench: $(call installed,train$(comma)bench)  ## ARGS="DATA WORK"; see docs/speed.md
	$(BIN)/python -m benchmarks.speed.serving $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
		{ echo 'oodguard needs Python 3.14: make PYTHON=/path/to/python3.14' >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --no-compile -c constraints.txt -e '.$(if $(filter serve,$*),,[$(subst +,$(comma),$*)])'
	@# On every core, where pip takes one. Like pip, it passes over files that are not valid Python.
	@$(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib || true
	@touch $@
