PYTHON ?= python3
BIN := .venv/bin
KERNELS := blockdraft/engines/native/kernels
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadfile --no-loadscope-reorder
DEMO := google-t5/t5-small --task summarization -i examples/articles.txt
# The tests compile the few modules that they import, once, which is quicker than pip compiling all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test pytest test-large lint pins

install: .venv/.user

demo: .venv/.user
	$(BIN)/blockdraft generate $(DEMO)
	$(BIN)/blockdraft bench $(DEMO)

# The linters run beside the tests, since they use only one core.
test: .venv/.dev
	$(MAKE) --jobs 2 --no-print-directory lint pytest

pytest: .venv/.dev
	$(PYTEST) --numprocesses 2

# The largest models are all in one file, so only one worker ever holds them. A second needs spare memory.
test-large: WORKERS ?= $(shell $(BIN)/python -c 'import psutil; print(1 + (psutil.virtual_memory().available > 14e9))')
test-large: .venv/.dev
	$(PYTEST) --numprocesses $(WORKERS) -m large

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)/* tests/engines/native/*.cpp
	$(BIN)/clang-tidy --quiet $(KERNELS)/amx.cpp $(KERNELS)/module.cpp -- -DCAN_ASSEMBLE_AMX -std=c++20 -Wall -Wextra \
	    $$($(BIN)/python -c 'import nanobind, sysconfig; print("-isystem", nanobind.include_dir(), "-isystem", sysconfig.get_path("include"))')

# After a change of dependencies: pin whatever .venv holds, without local tags such as +cpu.
pins:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Blockdraft needs Python 3.11+. Set PYTHON.")'
	$(PYTHON) -m venv .venv

# A stamp for each set of extras that has been installed.
.venv/.user: EXTRAS := cpu,export,serve,speech
.venv/.dev: EXTRAS := dev
.venv/.dev: PIP_FLAGS := --no-compile
.venv/.user .venv/.dev: pyproject.toml setup.py constraints.txt $(wildcard $(KERNELS)/*) | $(BIN)/pip
	rm -f $(KERNELS)/../*.so
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@
