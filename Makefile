# Each target sets up what it needs. Only Python 3.11 or later, git and make are assumed.
PYTHON ?= python3
UV := $(or $(shell command -v uv 2>/dev/null),.tools/bin/uv)
NPM := $(shell command -v npm 2>/dev/null)
BIN := .venv/bin
CPU_TORCH := $(if $(PIP_FIND_LINKS),$(firstword $(wildcard $(PIP_FIND_LINKS)/torch-*+cpu-*.whl)))

# uv installs no bytecode, so with this set every process that a test starts would compile it all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-engines test-clients bench pins

demo: .venv-local/installed
	.venv-local/bin/proxy demo $(ARGS)

# xdist would leave the files with the fewest tests, which are the slowest, to one core at the end.
test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-engines: .venv/installed .venv-local/installed
	UV=$(UV) tests/engines/run $(ARGS)

test-clients: .venv/installed .venv-clients/installed $(if $(NPM),tests/clients/node_modules/installed)
	$(BIN)/pytest -q tests/clients $(ARGS)

bench: .venv/installed .venv-bench/installed
	$(BIN)/python -m benchmarks.overhead $(ARGS)

# Rewrites constraints.txt with the newest versions that pyproject.toml allows.
pins: | $(UV)
	$(UV) pip compile -q pyproject.toml $(addprefix --extra ,redis tiktoken uvicorn xgrammar) \
		--group dev --python-version 3.11 --no-header --no-annotate --upgrade -o constraints.txt

.tools/bin/uv:
	$(PYTHON) -m venv .tools && .tools/bin/pip install -q uv \
		|| $(PYTHON) -m pip install -q --upgrade --target .tools uv

.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv -q --allow-existing -p $(PYTHON) .venv
	$(UV) pip install -q -p .venv -c constraints.txt -e '.[redis,tiktoken,uvicorn,xgrammar]' --group dev
	touch $@

.venv-bench/installed: benchmarks/overhead/peers.txt
.venv-clients/installed: tests/clients/requirements.txt
.venv-bench/installed .venv-clients/installed: | $(UV)
	$(UV) venv -q --allow-existing -p $(PYTHON) $(@D)
	$(UV) pip install -q -p $(@D) -r $^
	touch $@

tests/clients/node_modules/installed: tests/clients/package.json
	$(NPM) install --prefix tests/clients --no-package-lock --no-audit --no-fund
	touch $@

# transformers needs an older tokenizers, so torch has an environment of its own. Its CPU build
# goes in first, where it can be had: the default build brings 3 GB of CUDA libraries.
.venv-local/installed: pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing -p $(PYTHON) .venv-local
	$(if $(CPU_TORCH),$(UV) pip install -p .venv-local '$(CPU_TORCH)' ||) \
		$(UV) pip install -p .venv-local --torch-backend cpu torch \
		|| echo "No CPU build of torch could be had; installing the default one."
	$(UV) pip install -p .venv-local -e '.[local]'
	touch $@
