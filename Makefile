# Every target sets up what it needs in .venv and build/. nvcc is optional.
PYTHON ?= python3
WERROR ?= OFF

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export RABBET_BUILD_DIR := $(CURDIR)/build/native

HAS_NVCC := $(shell command -v nvcc)
HAS_GPU := $(and $(HAS_NVCC),$(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU))
CUPY := $(if $(HAS_GPU),cupy-cuda13x)
DISASSEMBLER := $(if $(HAS_NVCC),nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm)
CXX_SOURCES = $(shell find include src tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

# $(call install,extras,whether to build the C++ tests,other packages). It rebuilds what changed.
install = $(BIN)/pip install --quiet --no-compile --no-build-isolation --editable '.[$(1)]' $(3) \
	--config-settings=build-dir=$(RABBET_BUILD_DIR) \
	--config-settings=cmake.define.RABBET_TESTS=$(2) \
	--config-settings=cmake.define.RABBET_WERROR=$(WERROR)
BUILDING = @echo 'Installing and building rabbet. The first time takes a few minutes.'

.PHONY: demo test test-gpu test-release lint format bench clean test-setup
.NOTPARALLEL:

demo: .venv/ready
	$(BUILDING)
	@$(call install,demo,OFF,$(CUPY))
	$(BIN)/python -m rabbet demo $(ARGS)

test: test-setup
	$(RABBET_BUILD_DIR)/tests/cpp/rabbet_tests --gtest_brief=1
	$(BIN)/cmake -S . -B build/sanitized -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
		-DRABBET_CUDA=OFF -DRABBET_TESTS=ON -DRABBET_SANITIZE=ON
	$(BIN)/cmake --build build/sanitized -- --quiet
	build/sanitized/tests/cpp/rabbet_tests --gtest_brief=1
	@$(BIN)/python tools/gpu_suite.py status
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n auto --maxprocesses 4 -m 'not release' $(ARGS)

test-gpu: test-setup
	$(BIN)/python tools/gpu_suite.py run $(RABBET_BUILD_DIR)/tests/cpp/rabbet_tests

test-release: test-setup
	$(BIN)/pytest -q -m release

lint: .venv/ready
	@$(call install,test$(comma)lint,ON)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python tools/clang_tidy.py $(RABBET_BUILD_DIR)

format: .venv/ready
	@$(call install,lint,OFF)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_SOURCES)

bench: .venv/ready
	$(BUILDING)
	@$(call install,bench,OFF)
	$(BIN)/python benchmarks/run.py $(ARGS)
	$(BIN)/python benchmarks/report.py

clean:
	rm -rf .venv build

comma := ,

test-setup: .venv/ready
	$(BUILDING)
	@$(call install,test,ON,$(CUPY) $(DISASSEMBLER))

.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip scikit-build-core nanobind cmake ninja
	touch $@
