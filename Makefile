PYTHON ?= python3
BIN := .venv/bin
# hqq would otherwise try to build CUDA kernels that the cache does not use.
export DISABLE_CUDA := 1

.PHONY: run test lint test-oldest chromium record bench-quality bench-speed bench-app
.PHONY: test-space load-test

run: .venv/installed
	$(BIN)/python app.py

test: .venv/installed chromium
	$(BIN)/python -m pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# For the browser tests.
chromium:
	@command -v chromium >/dev/null || { \
		if command -v apt-get >/dev/null; then \
			sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
			$$sudo apt-get update -qq && $$sudo apt-get install -y -qq chromium; \
		else echo "The browser tests need Chromium on PATH, as chromium."; exit 1; fi; }

# The contract tests on the lowest version of each library that requirements.txt admits.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest tests/test_contract.py tests/test_backends.py tests/test_packed.py \
		tests/test_kernels.py tests/test_engines.py

.venv-oldest/installed: requirements.txt
	$(PYTHON) -m venv --clear .venv-oldest
	sed 's/>=/==/' requirements.txt > .venv-oldest/oldest.txt
	.venv-oldest/bin/python -m pip install --quiet -r .venv-oldest/oldest.txt pytest pytest-timeout hypothesis
	touch $@

# A bare checkout of what is committed, in a new environment, started as a Space would start it.
test-space: .venv/installed
	$(BIN)/python -m pytest tests/check_space.py

# The run that the page opens on.
record: .venv/installed
	$(BIN)/python -m kvlens compare --preset question --max-new-tokens 96 --save presets/recorded/compare.json

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

bench-quality: .venv/installed
	$(BIN)/python -m benchmarks.quality --model $(MODEL)

bench-speed: .venv/installed
	CMAKE_ARGS=-DGGML_NATIVE=ON $(BIN)/python -m pip install --quiet --no-binary llama-cpp-python llama-cpp-python
	$(BIN)/python -m benchmarks.speed --model $(MODEL)

bench-app: .venv/installed chromium
	$(BIN)/python -m benchmarks.app

load-test: .venv/installed
	$(BIN)/python -m benchmarks.load
