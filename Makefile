PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test test-all numerics release lint docs bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

run: install
	$(BIN)/fedkin run

test: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not full"

# The tests talk only to loopback, so their one real model is fetched first. Without it, its test skips.
# With EVERY=1, the long grids take every method. tests/support/grids.py says which they take otherwise.
test-all: install
	-HF_HUB_DISABLE_TELEMETRY=1 timeout 180 $(BIN)/hf download --quiet sentence-transformers/all-MiniLM-L6-v2 \
	    config.json model.safetensors tokenizer.json tokenizer_config.json
	FEDKIN_EVERY_METHOD=$(EVERY) $(BIN)/pytest -n 2 --dist worksteal

numerics: install
	PYTHONPATH=tests/support $(BIN)/python tests/platform/core/test_numerics.py

# Run ids then leave fedkin's own code out, so results that were cached under the same NUMERICS are reused.
release: install
	$(BIN)/pytest -q tests/platform/core/test_numerics.py
	$(BIN)/python -m fedkin.user_code.library_code

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, as a web site in site/. Any warning, such as a broken link, fails the build.
docs: install
	$(BIN)/mkdocs build --strict

# Flower pins its own Ray, so the peers get an environment of their own.
.venv-peers/installed: benchmarks/drivers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -c constraints.txt torch
	.venv-peers/bin/pip install --quiet -r $<
	touch $@

bench: install .venv-peers/installed
	$(BIN)/python benchmarks/peers.py
