PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup run test bench screenshots docs

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "weightsmith needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@touch $@

run: setup
	@if [ -t 0 ] && [ -t 1 ]; then $(BIN)/weightsmith; else $(BIN)/weightsmith convert $(DEMO_MODEL) --format fp8; fi

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

bench: setup
	$(BIN)/python tests/benchmarks/quality.py $(BENCH)

docs: setup
	$(BIN)/python tests/doc_tables.py

screenshots: setup
	$(BIN)/python tests/screenshots.py
