PINNED := $(shell cat .python-version)
BIN := .venv/bin

# The pinned Python if there is one, else the default one. That is looked up from another folder, since in this one
# pyenv obeys .python-version and does not start its default.
WHERE := -c 'import sys; print(sys.executable)'
ifndef PYTHON
PYTHON := $(shell python$(PINNED) $(WHERE) 2>/dev/null || (cd / && python3 $(WHERE)))
endif
FOUND := $(shell "$(PYTHON)" -c 'import sys; print(*sys.version_info[:2], sep=".")')

.PHONY: install demo test test-slow test-devices lint docs bench gpu-check pinned-python supported-python

install: pinned-python .venv/with-dev

demo: supported-python .venv/with-package
	$(BIN)/humble study demo

test: install
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: install
	$(BIN)/pytest -n 2 -m slow

test-devices: install
	$(BIN)/pytest -n 2 tests/devices --accelerator sim

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/reference/build.py

bench: pinned-python .venv-bench/with-peers
	.venv-bench/bin/python benchmarks/peers.py $(if $(DATA),--data $(DATA))
	.venv-bench/bin/python benchmarks/shortcuts.py $(if $(DATA),--data $(DATA))
	.venv-bench/bin/python benchmarks/width.py
	.venv-bench/bin/python benchmarks/choosing.py
	.venv-bench/bin/python benchmarks/tables.py
	.venv-bench/bin/python benchmarks/segmentation.py --measured 0
	.venv-bench/bin/python benchmarks/promises.py --parts times

gpu-check: pinned-python .venv-bench/with-peers
	.venv-bench/bin/python benchmarks/gpu.py $(if $(DATA),--data $(DATA))

supported-python:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(PINNED)".split("."))))' || { \
		echo "This needs Python $(PINNED) or later, and $(PYTHON) is $(FOUND)."; \
		echo "Install a newer one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python"; \
		exit 1; } >&2

pinned-python:
	@test "$(FOUND)" = "$(PINNED)" || { \
		echo "This needs Python $(PINNED), the newest that onnxruntime is built for, and $(PYTHON) is $(FOUND)."; \
		echo "Put python$(PINNED) on the PATH, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python$(PINNED)"; \
		echo "'make demo' also runs on later versions."; \
		exit 1; } >&2

# An environment that another version of Python made is made again.
.venv/python-$(FOUND) .venv-bench/python-$(FOUND):
	"$(PYTHON)" -m venv --clear $(@D)
	touch $@

.venv/with-package: .venv/python-$(FOUND) pyproject.toml
	$(BIN)/pip install --editable .
	touch $@

.venv/with-dev: .venv/python-$(FOUND) pyproject.toml
	$(BIN)/pip install --editable ".[dev]"
	touch .venv/with-package $@

# The peers get an environment of their own. torchattacks and batchbald-redux pin libraries that they do not need, and
# torch-uncertainty declares Python 3.13 as its newest, though it is pure Python.
.venv-bench/with-peers: .venv-bench/python-$(FOUND) pyproject.toml benchmarks/requirements.txt
	.venv-bench/bin/pip install --editable ".[onnx]" --requirement benchmarks/requirements.txt
	.venv-bench/bin/pip install --no-deps --ignore-requires-python "torchattacks>=3.5.1" "torch-uncertainty>=0.13" "batchbald-redux>=2.0.5"
	touch $@
