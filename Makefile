PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The frameworks stay out of $(VENV). Strands caps mcp, so has its own, in which mcp 1 is tested too.
FRAMEWORKS := $(VENV)-frameworks
STRANDS := $(VENV)-strands
OLD_CLIENTS := $(VENV)/old-clients

RUST := analyzer/compiled/Cargo.toml $(wildcard analyzer/compiled/src/*.rs)
RUST += analyzer/clock/Cargo.toml $(wildcard analyzer/clock/src/*.rs)

# Many tests wait for a process or a timeout, so more workers than cores finish sooner.
CORES := $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
WORKERS ?= $(shell expr $(CORES) + 2)

# Many images set it. Each of pytest's workers would then rewrite the assertions of every test.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo environments servers bytecode test test-pure test-old-clients test-frameworks test-install
.PHONY: test-integration gauntlet field mutate fuzz bench bench-peer lint lint-rust

demo: $(VENV)/.installed
	$(BIN)/python -m examples.refund.demo

# All that the tests and the linters need. An install replaces the compiled module, so run this
# alone before you run other targets side by side.
environments: $(addprefix $(VENV)/.installed-,test integration lint) \
	$(FRAMEWORKS)/.ready $(STRANDS)/.ready $(OLD_CLIENTS)/.ready

# Builds the Collector and Jaeger, and installs Phoenix, unless they are in the cache.
servers: $(VENV)/.installed-test $(VENV)/.installed-integration
	PYTHONPATH=tests nice $(BIN)/python -m integration.binaries

# The tests start Python hundreds of times, and let it write no bytecode. Each start would compile
# the source again.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q agentidem_otel analyzer/agentidem_analyzer benchmarks examples tests

test test-pure test-old-clients test-frameworks test-integration gauntlet: bytecode

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal

# The state, without the compiled module. For exports, test_compiled.py compares both ways.
test-pure: $(VENV)/.installed-test
	AGENTIDEM_PURE_PYTHON=1 $(BIN)/python -m pytest -n $(CORES) --dist worksteal tests/contract tests/state

# The hooks again, with the older client libraries that many agents pin.
test-old-clients: $(VENV)/.installed-test $(OLD_CLIENTS)/.ready
	PYTHONPATH=$(abspath $(OLD_CLIENTS)) $(BIN)/python -m pytest -n $(CORES) --dist worksteal tests/clients \
		-k 'not (httpx or smtplib or test_httpcore.py or each_command)'

test-frameworks: $(FRAMEWORKS)/.ready $(STRANDS)/.ready
	$(FRAMEWORKS)/bin/python -m pytest -n $(CORES) --dist worksteal tests/frameworks \
		--ignore=tests/frameworks/test_strands.py
	$(STRANDS)/bin/python -m pytest tests/frameworks/test_strands.py \
		tests/frameworks/test_mcp_versions.py

# Fresh environments, with Rust and with none. The README's commands and the demo run in them.
test-install: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n $(CORES) tests/integration/test_install.py

# A file's tests stay on one worker, since they share its servers.
# examples/no_edit is served from $(FRAMEWORKS).
test-integration: servers $(FRAMEWORKS)/.ready
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile tests/integration \
		--ignore=tests/integration/test_install.py

# Every agent of both gauntlets, and the totals. `make test` and `test-integration` run samples.
gauntlet: $(VENV)/.installed-test $(VENV)/.installed-integration
	GAUNTLET=whole $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal tests/gauntlet
	GAUNTLET=whole $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal \
		tests/integration/test_store_gauntlet.py

# Installs the apps of examples/field, and tests each. For one: make field ARGS=nanobot
field: $(VENV)/.installed-test
	$(BIN)/python scripts/field.py $(ARGS)

# Lists the small changes to the checks that no test notices. For less: make mutate ARGS=checks/keys.py
mutate: $(VENV)/.installed-mutate
	$(BIN)/python scripts/mutate.py $(ARGS)

# Feeds the readers damaged input for some seconds: make fuzz ARGS=-max_total_time=600
fuzz: $(VENV)/.installed-fuzz
	$(BIN)/python scripts/fuzz.py $(ARGS)

# Generates about 42 GB in the temporary folder. For less: make bench ARGS='--spans 100000'
bench: $(VENV)/.installed-bench $(FRAMEWORKS)/.ready
	$(BIN)/python -m benchmarks --frameworks $(FRAMEWORKS)/bin/python $(ARGS)

bench-peer: $(VENV)/.installed
	$(BIN)/python -m benchmarks.peer

# mypy checks each hook against the real framework.
lint: $(VENV)/.installed-lint $(FRAMEWORKS)/.ready $(STRANDS)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(FRAMEWORKS)/bin/mypy --strict --exclude 'integrations/strands\.py$$'
	$(STRANDS)/bin/mypy --strict --cache-dir $(STRANDS)/.mypy_cache -m agentidem_otel.integrations.strands
	$(BIN)/lint-imports

lint-rust:
	cd analyzer/compiled && cargo fmt --check && cargo clippy --quiet -- -D warnings
	cd analyzer/clock && cargo fmt --check && cargo clippy --quiet -- -D warnings

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(RUST) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml $(RUST) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[$*]'
	@touch $@

$(FRAMEWORKS)/.ready: EXTRAS := langchain,pydantic-ai,openai-agents,mcp,test-frameworks
$(STRANDS)/.ready: EXTRAS := strands,test-strands
$(FRAMEWORKS)/.ready $(STRANDS)/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python --editable '.[test,lint,$(EXTRAS)]'
	@touch $@

$(OLD_CLIENTS)/.ready: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) aiohttp==3.11.18 urllib3==1.26.20
	@touch $@

# OpenTelemetry's packages pin each other. pip backtracks over them for minutes, and can give up.
$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'uv>=0.8'
