PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
BENCH := mkdir -p .benchmarks && $(BIN)/pytest tests/benchmarks --benchmark-quiet
RECENT := import sys; sys.exit(sys.version_info < (3, 11))
FOLDERS := estimators datasets harness reports
TEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
ORACLES := test_oracles.py test_layerwise.py test_ngram.py test_self_sample.py test_synthetic.py \
	core/test_drift.py core/test_summary.py curvature distances inputs statistics tracing

.PHONY: run test test-fast lint typecheck install bench bench-compare accept

# Options go in ARGS: make run ARGS="--profile standard"
run: $(INSTALLED)
	@$(BIN)/python run_all.py $(ARGS)

# A file's tests share their fixtures, so they stay in one process. For one in all: ARGS="-n 0"
test: $(INSTALLED)
	$(TEST) $(ARGS)

test-fast: $(INSTALLED)
	$(TEST) $(addprefix tests/estimators/,$(ORACLES)) $(ARGS)

# The timings become the ones that bench-compare starts from. Options go in ARGS: -k mixture
bench: .venv/.peers
	$(BENCH) --benchmark-json .benchmarks/new.json $(ARGS)
	@mv .benchmarks/new.json .benchmarks/old.json

bench-compare: .venv/.peers
	@test -f .benchmarks/old.json || { echo "Run make bench on the old code first."; exit 2; }
	$(BENCH) --benchmark-json .benchmarks/new.json $(ARGS)
	$(BIN)/fsdbench compare .benchmarks/old.json .benchmarks/new.json

# For when a change to a method's FLOPs, bytes or scores is meant.
accept: $(INSTALLED)
	$(BIN)/fsdbench baseline tests/baseline.json --accept
	$(BIN)/fsdbench baseline tests/baseline-learners.json --accept

lint: $(INSTALLED) .typed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=.typed $(BIN)/lint-imports --no-cache

typecheck: $(INSTALLED) .typed
	MYPYPATH=.typed $(BIN)/mypy --strict -p fsdbench -m run_all
	MYPYPATH=.typed $(BIN)/mypy --strict docs/tables.py

# mypy and import-linter cannot follow the editable install's mapping, so they get links.
.typed:
	@mkdir -p .typed/fsdbench
	@for folder in $(FOLDERS); do ln -sfn ../../$$folder .typed/fsdbench/$$folder; done

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@test ! -e .venv/pyvenv.cfg || $(BIN)/python -c "$(RECENT)" || \
		{ echo ".venv was not made by a working Python 3.11 or later. Remove it, and try again."; exit 2; }
	@test -x $(BIN)/pip || $(PYTHON) -c "$(RECENT)" || \
		{ echo "fsdbench needs Python 3.11 or later. Name one: make PYTHON=python3.11"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	@touch $@

.venv/.peers: $(INSTALLED)
	$(BIN)/pip install --editable ".[bench]"
	@touch $@
