PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEER := .bench/llm-compressor
AUTO_ROUND := .bench/auto-round
LOADERS := .runtimes/vllm/.ready .runtimes/sglang/.ready
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Modules are compiled when they are first imported, and the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run test test-runtimes test-vllm-quick check-folder faults test-gpu test-server bench bench-ablation bench-quality bench-gpu screenshots docs

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "weightsmith needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e '.[dev]'
	@touch $@

run: setup
	@if [ -t 0 ] && [ -t 1 ]; then $(BIN)/weightsmith; else $(BIN)/weightsmith convert $(DEMO_MODEL) --format fp8; fi

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --ignore tests/runtimes

# Only torch brings its dependencies: those of the runtimes are gigabytes of kernels that their loaders never call.
.runtimes/%/.ready: tests/runtimes/environments/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --constraint $< torch
	$(@D)/bin/pip install --quiet --no-compile --no-deps --requirement $<
	@touch $@

test-runtimes: setup $(LOADERS)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/runtimes $(ARGS)

test-vllm-quick: setup .runtimes/vllm/.ready
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/runtimes -m quick

check-folder: setup $(LOADERS)
	$(if $(FOLDER),,$(error Name a converted folder: make check-folder FOLDER=out [SOURCE=model]))
	PYTHONPATH=tests $(BIN)/python -m runtimes.check "$(FOLDER)" $(if $(SOURCE),--source "$(SOURCE)")

faults: setup
	FAULTS=200 OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/core/conversion/test_faults.py

# llm-compressor needs another transformers; it gets the same torch.
$(PEER)/.ready:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install 'llmcompressor==0.15.*' $$(grep ^torch== constraints.txt)
	@touch $@

$(AUTO_ROUND)/.ready:
	$(PYTHON) -m venv $(AUTO_ROUND)
	$(AUTO_ROUND)/bin/pip install 'auto-round==0.16.*' compressed-tensors $$(grep ^torch== constraints.txt)
	@touch $@

bench: setup $(PEER)/.ready
	$(BIN)/python tests/benchmarks/speed.py --llm-compressor $(PEER)/bin/python $(BENCH)
	$(BIN)/python tests/benchmarks/choosing.py
	$(BIN)/python tests/benchmarks/startup.py

bench-ablation: setup
	OMP_NUM_THREADS=1 $(BIN)/python tests/benchmarks/ablation.py $(BENCH)

bench-quality: setup $(PEER)/.ready $(AUTO_ROUND)/.ready
	$(BIN)/python tests/benchmarks/quality.py $(BENCH)

test-gpu: setup
	$(BIN)/pytest -m gpu

test-server: setup
	@command -v vllm || { echo "This needs a full installation of vLLM on the PATH."; exit 2; }
	$(BIN)/pytest -rP tests/runtimes/test_real_server.py $(ARGS)

bench-gpu: setup
	$(BIN)/python tests/benchmarks/speed.py --device cuda:0 --only h100 $(BENCH)

docs: setup
	$(BIN)/python tests/doc_tables.py

screenshots: setup
	$(BIN)/python tests/screenshots.py
