PYTHON ?= python3
BIN := .venv/bin

.PHONY: verify test report-card frameworks history benchmark gpu-check

verify: .venv/installed
	$(BIN)/tspec verify

# One thread for each worker: the tests' arrays are too small to gain from more.
# The conformance tests come apart from the others, since they start workers of their own.
test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy implementations/benchmarks
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8
	$(BIN)/pytest -q conformance_tests

report-card: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python tests_of_the_suite/report_card.py
	OMP_NUM_THREADS=1 $(BIN)/python tests_of_the_suite/observed_card.py

frameworks: .venv/installed
	$(BIN)/python -m benchmarks.frameworks

history: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.history $(ARGS)

benchmark: .venv-peers/installed
	.venv-peers/bin/python -m benchmarks $(ARGS)

# No environment is made: this runs on a machine's own packages, without a network.
gpu-check:
	$(PYTHON) implementations/benchmarks/gpu_check.py $(ARGS)

# eole pins another PyTorch, so what it needs is listed apart.
.venv-peers/installed: pyproject.toml implementations/benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --editable ".[dev]" -r implementations/benchmarks/peers.txt
	.venv-peers/bin/pip install --quiet --no-deps eole==0.6.4
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
