# Each target sets up what it needs in .venv. Python 3.11 or later and make are enough.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
GENERATOR := .venv/generator
STUBS_TO ?= client

.PHONY: setup demo test lint stubs check-stubs settings-page bench suites

# Sandboxed children cannot write bytecode, so each would compile the sources anew.
setup: .venv/installed
	$(BIN)/python -m compileall -q client server

demo: setup
	$(BIN)/kernq demo

test: setup
	$(BIN)/kernqd toolchain install python
	$(BIN)/pytest $(TEST)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

suites: setup
	$(BIN)/python -m tests.support.suites $(SUITES)

bench: .venv/peers/installed
	.venv/peers/bin/kernqd toolchain install python
	.venv/peers/bin/python -m benchmarks $(BENCH)

.venv/peers/installed: pyproject.toml requirements/dev.txt requirements/bench.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/peers
	$(INSTALL) --python .venv/peers/bin/python --requirement requirements/dev.txt \
		--requirement requirements/bench.txt --editable '.[sycl,cuda,dask]'
	touch $@

stubs: $(GENERATOR)/installed
	PATH="$(CURDIR)/$(GENERATOR)/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=$(STUBS_TO) --mypy_out=quiet:$(STUBS_TO) proto/kernq/v1/*.proto
	PATH="$(CURDIR)/$(GENERATOR)/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--grpc_python_out=$(STUBS_TO) --mypy_grpc_out=quiet:$(STUBS_TO) proto/kernq/v1/service.proto

settings-page: setup
	$(BIN)/python -m tests.support.settings_page > docs/settings.md

check-stubs:
	rm -rf .venv/fresh-stubs && mkdir -p .venv/fresh-stubs
	$(MAKE) stubs STUBS_TO=.venv/fresh-stubs
	diff -r -x __init__.py -x __pycache__ .venv/fresh-stubs/kernq/v1 client/kernq/v1

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements/dev.txt uv

.venv/installed: pyproject.toml requirements/dev.txt | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --requirement requirements/dev.txt --editable '.[sycl,cuda,dask]'
	touch $@

$(GENERATOR)/installed: requirements/stubs.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(GENERATOR)
	$(INSTALL) --python $(GENERATOR)/bin/python --requirement $<
	touch $@
