# Every target sets up what it needs in .venv and build/. nvcc is optional.
PYTHON ?= python3
WERROR ?= OFF
# pip, or another program from PyPI that takes the options of `pip install`.
INSTALLER ?= pip install

SHELL := bash
.SHELLFLAGS := -o pipefail -c
export VIRTUAL_ENV := $(CURDIR)/.venv
BIN := $(VIRTUAL_ENV)/bin
TOOLS := .venv/ready-for-$(firstword $(INSTALLER))
export PATH := $(BIN):$(PATH)
# With `make --jobs`, the builds that a recipe starts still choose their own number of jobs.
unexport MAKEFLAGS

comma := ,
goal_is = $(filter $(1),$(MAKECMDGOALS))
HAS_NVCC := $(shell command -v nvcc)
# The compute capabilities of this machine's GPUs that rabbet supports, such as 86,90.
PRESENT_GPUS := $(if $(HAS_NVCC),$(shell \
	nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| awk '$$1 + 0 >= 8 { print $$1 * 10 }' | sort -nu | paste -sd,))

# The GPUs to compile for: all, none, or compute capabilities. Without a GPU the tests compile for
# Hopper, so that they can still check the generated code of every kernel.
ifeq ($(HAS_NVCC),)
GPUS ?= none
else ifneq ($(call goal_is,test-gpu test-release wheel),)
GPUS ?= all
else ifeq ($(filter-out demo bench,$(MAKECMDGOALS)),)
GPUS ?= $(or $(PRESENT_GPUS),none)
else
GPUS ?= $(or $(PRESENT_GPUS),90)
endif
export RABBET_BUILD_DIR := $(CURDIR)/build/gpus-$(subst $(comma),-,$(GPUS))

CUDA_MAJOR = $(shell nvcc --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
CUPY := $(if $(PRESENT_GPUS),cupy-cuda$(CUDA_MAJOR)x)
DISASSEMBLER := $(if $(HAS_NVCC),nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm)
CXX_SOURCES = $(shell find include src tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

FOR_THE_GPUS = --config-settings=cmake.define.RABBET_CUDA=$(if $(filter none,$(GPUS)),OFF,AUTO) \
	--config-settings=cmake.define.RABBET_GPUS=$(GPUS)
# $(call install,extras,whether to build the C++ tests,other packages). It rebuilds what changed.
install = $(BIN)/$(INSTALLER) --quiet --no-compile --no-build-isolation --editable '.[$(1)]' $(3) \
	--config-settings=build-dir=$(RABBET_BUILD_DIR) $(FOR_THE_GPUS) \
	--config-settings=cmake.define.RABBET_TESTS=$(2) \
	--config-settings=cmake.define.RABBET_WERROR=$(WERROR)
BUILDING = @echo 'Installing and building rabbet (GPUs: $(GPUS)). The first time takes a few minutes.'
# $(call timed,name of a stage) goes before a command, and prints how long that took.
timed = @TIMEFORMAT='== $(1): %0R s, and %0U + %0S s of processor time'; time
# Follows a GoogleTest program, and counts its skipped tests by reason in place of listing them.
BRIEFLY = --gtest_brief=1 | awk '/: Skipped$$/ { getline; count[$$0]++; next } NF; \
	END { for (reason in count) printf "%6d skipped: %s\n", count[reason], reason }'

.PHONY: demo test test-gpu test-release lint format reference bench wheel clean
.PHONY: test-setup test-cpp test-sanitized lint-python lint-cpp

demo: $(TOOLS)
	$(BUILDING)
	@$(call install,demo,OFF,$(CUPY))
	$(BIN)/python -m rabbet demo $(ARGS)

# Some Python tests have deadlines, so under `make --jobs` they wait until all else is done.
test: test-sanitized test-cpp $(call goal_is,lint)
	@$(BIN)/python tools/gpu_suite.py status
	$(call timed,Python tests) OMP_WAIT_POLICY=PASSIVE \
		$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m 'not release' $(ARGS)

test-gpu: test-setup
	$(BIN)/pytest -q tests/codegen
	$(BIN)/python tools/gpu_suite.py run $(RABBET_BUILD_DIR)/tests/cpp/rabbet_tests $(ARGS)

test-release: test-setup
	$(BIN)/pytest -q -m release

lint: lint-python lint-cpp

format: $(TOOLS)
	@$(call install,lint,OFF)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_SOURCES)

reference: test-setup
	$(BIN)/python tools/reference.py
	$(BIN)/python tests/python/test_public_names.py

bench: $(TOOLS)
	$(BUILDING)
	@$(call install,bench,OFF)
	$(BIN)/python benchmarks/run.py $(ARGS)
	$(BIN)/python benchmarks/report.py

wheel: $(TOOLS)
	@echo 'Building the wheel (GPUs: $(GPUS)).'
	@$(BIN)/$(INSTALLER) --quiet auditwheel patchelf
	@rm -rf build/unaudited
	@$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/unaudited . \
		--config-settings=build-dir=$(RABBET_BUILD_DIR)-wheel $(FOR_THE_GPUS) \
		--config-settings=cmake.define.RABBET_BUNDLE_OPENMP=ON
	$(BIN)/auditwheel repair --wheel-dir dist build/unaudited/*.whl

clean:
	rm -rf .venv build dist

test-setup: $(TOOLS)
	$(BUILDING)
	$(call timed,install and build) \
		$(call install,test$(if $(call goal_is,lint),$(comma)lint),ON,$(CUPY) $(DISASSEMBLER))

test-cpp: test-setup
	$(call timed,C++ tests) $(RABBET_BUILD_DIR)/tests/cpp/rabbet_tests $(BRIEFLY)

test-sanitized: $(TOOLS)
	@$(BIN)/cmake -S . -B build/sanitized -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
		-DRABBET_CUDA=OFF -DRABBET_TESTS=ON -DRABBET_SANITIZE=ON $(CMAKE_ARGS)
	$(call timed,sanitizer build) $(BIN)/cmake --build build/sanitized -- --quiet
	$(call timed,sanitized C++ tests) build/sanitized/tests/cpp/rabbet_tests $(BRIEFLY)

lint-python: test-setup
	$(call timed,ruff) ($(BIN)/ruff check && $(BIN)/ruff format --check)
	$(call timed,mypy) $(BIN)/mypy

lint-cpp: test-setup
	$(call timed,clang-format) $(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(call timed,clang-tidy) $(BIN)/python tools/clang_tidy.py $(RABBET_BUILD_DIR)

$(TOOLS):
	$(PYTHON) -m venv .venv
	$(call timed,build tools) $(BIN)/pip install --quiet --no-compile --upgrade \
		$(firstword $(INSTALLER)) scikit-build-core nanobind cmake ninja
	touch $@
