PYTHON ?= python3
BIN := .venv/bin

# Lets ccache reuse its results in another clone.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

.PHONY: install wheel windows demo test test-all test-vulkan test-builds test-properties test-floors test-install test-wheel test-windows lint docs benchmark charts check-upstream patches-edit patches-export

install: .venv/installed

.venv/build-tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip scikit-build-core pybind11 cmake ninja
	touch $@

.venv/installed: .venv/build-tools pyproject.toml CMakeLists.txt scripts/llama_source.py fitcheck/engine/toolkits.py \
		patches $(wildcard cmake/* bindings/* patches/* charts/*/*.json)
	@echo "Building llama.cpp and fitcheck. The first time takes about 10 minutes on 2 cores, and longer for a GPU."
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --editable '.[dev]'
	@$(BIN)/fitcheck --version
	touch $@

wheel: .venv/build-tools
	@echo "Building for Vulkan and each kind of processor. The first time takes about 25 minutes on 2 cores."
	scripts/build-wheel

windows: .venv/build-tools
	@echo "Building for Windows. The first time takes about 25 minutes on 2 cores."
	scripts/build-windows

demo: install
	$(BIN)/fitcheck plan qwen3.8-27b-ud-q4_k_m --vram 15500MiB -c 60k

test: install
	$(BIN)/python -m compileall -q fitcheck
	$(BIN)/pytest --numprocesses auto --dist worksteal

test-all: install
	$(BIN)/pytest --numprocesses auto --dist worksteal --slow

test-vulkan: install
	scripts/test-vulkan

test-install: install
	$(BIN)/pytest tests/installs/test_git_url.py

test-wheel: install
	$(BIN)/pytest tests/installs/test_wheel.py

test-windows: install
	$(BIN)/cmake --build dist/windows --target test-fit-ladder test-kv-lend test-few-mulmat ggml-sim
	xvfb-run --auto-servernum $(BIN)/pytest tests/installs/test_windows.py

test-floors: install
	$(BIN)/python scripts/check_floors.py

test-properties: install
	FITCHECK_PROPERTIES=long $(BIN)/pytest --numprocesses auto tests/test_properties.py

test-builds: install
	scripts/test-builds

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest fitcheck.engine._core

docs: install
	$(BIN)/python scripts/json_reference.py

benchmark: install
	$(BIN)/python scripts/benchmark_plan.py
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python scripts/benchmark_kernel.py

charts: install
	$(BIN)/fitcheck charts charts/data --out charts

check-upstream: install
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python scripts/check_upstream.py

patches-edit: .venv/build-tools
	$(BIN)/python scripts/llama_source.py edit llama.cpp

patches-export: .venv/build-tools
	$(BIN)/python scripts/llama_source.py export llama.cpp
