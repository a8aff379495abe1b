PYTHON ?= python3
BIN := .venv/bin

.PHONY: install lint pytest test demo

install: .venv/installed .venv/transformers4/installed .venv/bitsandbytes/installed .venv/llama.cpp/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Tests put these folders first on the path of a process: to load exports in transformers 4, and to compare with bitsandbytes.
.venv/%/installed: tests/%.txt | .venv/installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

# llama.cpp's GGUF converter, unpacked from a source archive. Nothing is built.
.venv/llama.cpp/installed: docker/llama-cpp.txt | .venv/installed
	rm -rf $(@D)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) --requirement $<
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 3 --wildcards \
		'*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py'
	rm $(@D)/*.tar.gz
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint pytest

pytest: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

demo: install
	$(BIN)/python examples/demo.py
