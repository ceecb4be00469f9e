PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc tests/native -name "*.cpp" -o -name "*.h")
PACKAGES := $(shell find src -type d -not -name __pycache__)
OTHER := $(if $(filter x86_64,$(shell uname -m)),aarch64,x86_64)
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq

.PHONY: run test slow-test gpu-test check format system-packages slow-system-packages

run: .venv/installed
	$(BIN)/anyshard generate HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2 --bits 8 \
		--prompt "What is the capital of France?" </dev/null

# The tests start hundreds of processes, which should not each compile the source.
test: check system-packages
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest

slow-test: .venv/installed slow-system-packages
	$(BIN)/pip install --quiet --disable-pip-version-check playwright==1.66.1
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -m slow

# For an environment that has a CUDA build of torch, anyshard and the tests' packages. Each part runs if another fails.
gpu-test:
	status=0; for part in "pytest tests/gpu" benchmarks.gpu_layer benchmarks.gpu_model; do \
		$(PYTHON) -m $$part || status=1; done; exit $$status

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

# For the tests of several hosts.
system-packages:
	@command -v ip >/dev/null || ($(APT) update && $(APT) install -y iproute2 >/dev/null)

# For the tests of the other architecture's kernels, of Clang, and of the chat page.
slow-system-packages: system-packages
	@(command -v $(OTHER)-linux-gnu-g++ && command -v qemu-$(OTHER) && command -v clang++ && command -v chromium) >/dev/null || \
		($(APT) update && $(APT) install -y g++-$(subst _,-,$(OTHER))-linux-gnu qemu-user clang chromium >/dev/null)

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-dev.txt
	touch $@

# The install lists the modules, so it is repeated when a folder gains or loses one.
.venv/installed: .venv/tools pyproject.toml CMakeLists.txt $(NATIVE) $(PACKAGES)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --disable-pip-version-check --no-build-isolation -e .
	touch $@
