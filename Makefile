# Every target sets up what it needs. CONTRIBUTING.md describes them.

PYTHON ?= python3
BIN := .venv/bin
BENCH ?= pipeline parallelism fully_sharded scaling fusion sharding step tracing interfaces layouts peaks finetune
BENCH_FOLDER = $(if $(FOLDER),--folder "$(FOLDER)")
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

# The path reaches the shell through the environment, so it may hold any character.
unexport TEXT
export DEMO_TEXT := $(value TEXT)

.PHONY: build demo test asan tsan lint format bench gpu-check clean packages library-packages
.NOTPARALLEL:

build: .venv/dev.installed packages build/dev/build.ninja
	$(BIN)/cmake --build --preset dev
	@ln -sfr build/dev/cli/headrace $(BIN)/headrace
	@ln -sfr build/dev/python/bindings/_C.so python/headrace/_C.so
	@for site in .venv/lib/python*/site-packages; do realpath python > $$site/headrace.pth; done

demo: library-packages build/demo/build.ninja
	$(BIN)/cmake --build --preset demo --target train_gpt
	@build/demo/examples/train_gpt $(if $(DEMO_TEXT),"$$DEMO_TEXT",README.md CONTRIBUTING.md docs/*.md)

test: build
	$(BIN)/ctest --preset dev
	HEADRACE_CACHE="$$PWD/build/dev/kernel-cache" $(BIN)/python -m pytest

asan tsan: %: .venv/dev.installed packages build/%/build.ninja
	$(BIN)/cmake --build --preset $@
	$(BIN)/ctest --preset $@

lint: .venv/dev.installed packages
	$(BIN)/python tools/lint.py $(ONLY)

format: .venv/dev.installed
	$(BIN)/python tools/lint.py --format $(ONLY)

bench: build
	$(if $(filter pipeline,$(BENCH)),$(BIN)/python bench/pipeline.py $(BENCH_FOLDER) $(ARGS))
	$(if $(filter parallelism,$(BENCH)),$(BIN)/python bench/parallelism.py $(BENCH_FOLDER))
	$(if $(filter fully_sharded,$(BENCH)),$(BIN)/python bench/fully_sharded.py $(BENCH_FOLDER))
	$(if $(filter scaling,$(BENCH)),$(BIN)/python bench/scaling.py $(BENCH_FOLDER))
	$(if $(filter fusion,$(BENCH)),$(BIN)/python bench/fusion.py $(BENCH_FOLDER))
	$(if $(filter sharding,$(BENCH)),$(BIN)/python bench/sharding.py $(BENCH_FOLDER))
	$(if $(filter step,$(BENCH)),$(BIN)/python bench/step.py $(BENCH_FOLDER) $(STEP))
	$(if $(filter tracing,$(BENCH)),$(BIN)/python bench/tracing.py $(BENCH_FOLDER))
	$(if $(filter interfaces,$(BENCH)),$(BIN)/python bench/interfaces.py)
	$(if $(filter interfaces,$(BENCH)),$(BIN)/cmake --build --preset dev --target bench_interfaces)
	$(if $(filter interfaces,$(BENCH)),build/dev/bench/bench_interfaces)
	$(if $(filter layouts,$(BENCH)),$(BIN)/torchrun --nproc-per-node 2 bench/layouts.py)
	$(if $(filter peaks,$(BENCH)),$(BIN)/python bench/peaks.py)
	$(if $(filter finetune,$(BENCH)),$(BIN)/python bench/finetune.py)

# It sets nothing up, and uses PYTHON as it is.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(PARTS) $(BENCH_FOLDER) $(if $(JSON),--json "$(JSON)") \
		$(if $(REPORT),--report "$(REPORT)")

clean:
	rm -rf build python/headrace/_C.so $(BIN)/headrace

packages: .venv/build.installed
	@tools/install_packages.sh

library-packages:
	@tools/install_packages.sh library

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/build.installed: requirements/build.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -r $<
	@touch $@

.venv/dev.installed: requirements/dev.txt .venv/build.installed
	$(BIN)/pip install --quiet -r requirements/build.txt -r $<
	@touch $@

build/%/build.ninja: CMakePresets.json .venv/build.installed
	$(BIN)/cmake --preset $* --fresh
