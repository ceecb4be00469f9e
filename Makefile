PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)

.PHONY: run test check format

run: .venv/installed
	$(BIN)/anyshard generate HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2 --bits 8 \
		--prompt "What is the capital of France?"

test: check
	$(BIN)/pytest

check: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-dev.txt
	touch $@

.venv/installed: .venv/tools pyproject.toml CMakeLists.txt $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --disable-pip-version-check --no-build-isolation -e .
	touch $@
