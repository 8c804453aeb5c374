PYTHON ?= python3
BIN := .venv/bin

.PHONY: clients demo demo-llama test test-deploy test-vllm test-vllm-newest lint tools

demo: .venv/installed
	$(BIN)/partywall demo

demo-llama: tools
	$(BIN)/partywall demo --llama-cpp .tools/smollm2-3-layers.gguf --llama-server .tools/env/bin/llama-server

# More workers than cores, since the tests on real servers mostly wait.
# The tests start hundreds of processes, which would each compile the source where Python may not keep bytecode.
test: tools
	$(BIN)/python -m compileall -q src tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist worksteal

test-deploy: tools
	$(BIN)/python -m tools.fetch --deploy
	$(BIN)/pytest -n 3 tests/deploy

test-vllm: tools
	$(BIN)/python -m tools.vllm_wheels
	$(BIN)/pytest tests/whole_vllm

# Not part of CI, so that a release of vLLM cannot break it.
test-vllm-newest: tools
	$(BIN)/python -m tools.vllm_wheels --newest
	STANDIN_WHEEL=newest $(BIN)/pytest tests/whole_vllm

clients: .venv/installed
	$(BIN)/python -m tests.clients

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

tools: .venv/installed-dev
	$(BIN)/python -m tools.fetch

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
