PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
FOLDERS := estimators datasets harness reports

.PHONY: run test lint typecheck install

# Options go in ARGS: make run ARGS="--profile standard"
run: $(INSTALLED)
	@$(BIN)/python run_all.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the editable install's mapping, so it gets the package as links.
typecheck: $(INSTALLED)
	@mkdir -p .typed/fsdbench
	@for folder in $(FOLDERS); do ln -sfn ../../$$folder .typed/fsdbench/$$folder; done
	MYPYPATH=.typed $(BIN)/mypy --strict -p fsdbench -m run_all

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	@touch $@
