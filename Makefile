# Each target sets up the environment that it needs in .venv. PYTHON picks the interpreter.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
WARM_MEMORY := GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8000000000
BUILD_INPUTS := pyproject.toml setup.py $(wildcard qwen_vl_safe/_kernels/csrc/*)
# The tests start hundreds of Pythons, and none should have to compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all coverage lint bench fuzz soak matrix hosts kernels

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(PYTEST) -m slow $(ARGS)

coverage: .venv/.test
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -n 2 --dist worksteal $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy qwen_vl_safe/vision_process.py # its stub hides it from the line above
	$(BIN)/lint-imports

bench: .venv/.test
	$(BIN)/python -m benchmarks.suite $(ARGS)
	$(WARM_MEMORY) $(BIN)/python -m benchmarks.repeated_work $(ARGS)
	$(WARM_MEMORY) $(BIN)/python -m benchmarks.frames $(ARGS)
	$(BIN)/python -m benchmarks.to_trainer $(ARGS)
	$(BIN)/python -m benchmarks.pictures $(ARGS) $(PNGS:%=--pngs %)
	$(BIN)/python -m benchmarks.small_record $(ARGS)
	$(BIN)/python -m benchmarks.audio
	$(BIN)/python -m benchmarks.stores
	$(BIN)/python -m benchmarks.dataset_check
	$(BIN)/python -m benchmarks.sweep $(if $(REAL),--real $(REAL))

fuzz: .venv/.test
	$(BIN)/python -m tests.support.fuzz 5000
	$(BIN)/python -m tests.support.fuzz_pixels 20000 1000000
	$(BIN)/python -m tests.support.fuzz_sounds 10000 1000000
	$(BIN)/python -m tests.support.fuzz_jpegs 5000 1000000

soak: .venv/.test
	$(BIN)/python -m tests.support.soak 5000
	$(BIN)/python -m tests.support.races 2000
	$(BIN)/python -m tests.support.temporary_faults 10000

matrix:
	.ci/matrix oldest newest bare

hosts:
	.ci/hosts $(ARGS)

kernels: .venv/.test
	.ci/kernels sanitizers
	.ci/kernels fuzz
	.ci/kernels aarch64

$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c .ci/current.txt -e .
	touch $@

# Most of these libraries' modules are never imported, and compiling them all is slow.
.venv/.test: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -c .ci/current.txt -e '.[test,lint]'
	$(BIN)/python -m pip install --quiet --no-compile --no-deps -r .ci/templates.txt
	touch $@
