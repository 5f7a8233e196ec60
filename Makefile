PYTHON ?= python3
BIN := .venv/bin

.PHONY: verify test report-card

verify: .venv/installed
	$(BIN)/tspec verify

# One thread for each worker: the tests' arrays are too small to gain from more.
test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

report-card: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python conformance_tests/tests/report_card.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
