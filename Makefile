PYTHON ?= python3
VENV := .venv
# A wheel to use in place of the checkout.
WHEEL :=
# For pip, when it installs a group of tools.
GROUP_FLAGS :=
BIN := $(VENV)/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-360M-Instruct
# GGUF files to measure with. Those in build/ are written when needed, and named SHAPE-MIX.
BENCH_MODEL ?= build/1.5b-Q4_K_M.gguf build/1.5b-Q2_K.gguf build/1.5b-Q8_0.gguf
CONTEXT_MODEL ?= build/seventh-Q4_K_M.gguf
# Another build's llama-bench, such as ik_llama.cpp's.
LLAMA_BENCH ?=
# For test-gpu and bench-gpu, which use $(PYTHON)'s own torch and no network.
DEVICE := cuda
# Wheels of what that Python lacks. make gpu-wheels fills it.
WHEELS := build/wheels
TEST_FLAGS := --numprocesses auto --maxprocesses 12 --dist worksteal
BENCH_FLAGS :=
GPU_BUILD := build/gpu
GPU_PYTHON := PYTHONPATH=$(abspath $(GPU_BUILD))/site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)

.PHONY: demo test lint test-install bench test-gpu bench-gpu gpu-wheels clean

demo: $(VENV)/installed
	$(BIN)/loadstone run $(DEMO_MODEL) "Why is the sky blue? Answer in a few sentences." --temperature 0 </dev/null

test: $(VENV)/installed $(VENV)/group-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/installed $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-install:
	PYTHON=$(PYTHON) bash tests/install.sh $(or $(WHEEL),.)

bench: $(VENV)/installed $(VENV)/group-bench $(BENCH_MODEL) $(CONTEXT_MODEL)
	$(BIN)/python -m bench.speed $(BENCH_MODEL) --context-model $(CONTEXT_MODEL) --chart docs/images/speed.svg \
		$(if $(LLAMA_BENCH),--llama-bench $(LLAMA_BENCH))
	$(BIN)/python -m bench.startup $(firstword $(BENCH_MODEL))

test-gpu: gpu-build-test
	LOADSTONE_TEST_DEVICE=$(DEVICE) OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest tests/gpu $(TEST_FLAGS)

bench-gpu: gpu-build-bench
	$(GPU_PYTHON) -m bench.gpu --device $(DEVICE) --folder $(GPU_BUILD) $(BENCH_FLAGS)

# Run it where there is a network. gguf is pure Python, so any machine will do.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $(WHEELS) "gguf>=0.19"

clean:
	rm -rf $(VENV) build

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Loadstone needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	@touch $@

# Editable, so only a change to the kernels or the dependencies needs another install.
$(VENV)/installed: $(VENV)/created pyproject.toml CMakeLists.txt $(shell find kernels -type f)
	@echo "Installing Loadstone and compiling its kernels. This takes a few minutes."
	$(BIN)/pip install --quiet $(or $(WHEEL),--editable .)
	@touch $@

$(VENV)/group-%: $(VENV)/created pyproject.toml
	$(BIN)/pip install --quiet $(GROUP_FLAGS) --group $*
	@touch $@

gpu-build-%:
	@$(PYTHON) -m bench.gpu_needs $* $(DEVICE) $(wildcard $(WHEELS)/*.whl)
	@echo "Building Loadstone into $(GPU_BUILD)."
	@rm -rf $(GPU_BUILD)/site
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target $(GPU_BUILD)/site \
		--config-settings build-dir=$(GPU_BUILD)/cmake $(wildcard $(WHEELS)/*.whl) $(or $(WHEEL),.)

build/%.gguf: | $(VENV)/group-bench
	@mkdir -p build
	$(BIN)/python -m bench.random_model $@ --shape $(word 1,$(subst -, ,$*)) --mix $(word 2,$(subst -, ,$*))
