PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/humble study demo

test: install
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peers get an environment of their own. torchattacks pins old releases of libraries that it does not need.
.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --editable . --requirement benchmarks/requirements.txt
	.venv-bench/bin/pip install --no-deps torchattacks
	touch $@

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/peers.py $(if $(DATA),--data $(DATA))
	.venv-bench/bin/python benchmarks/width.py
