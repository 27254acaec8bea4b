PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := sweeps/quickstart.toml
QUICK := changes cli hosts profiles worker test_api.py test_bounded_yaml.py test_files.py test_masking.py \
	test_records.py test_sharding.py test_units.py bench/test_bench_diff.py bench/test_links.py bench/test_table.py \
	diagnose/test_deaths.py diagnose/test_host.py diagnose/test_logs.py diagnose/test_trace_rules.py \
	engines/test_failures.py engines/test_settings.py engines/test_steps.py flags/test_grounds.py flags/test_parse.py \
	runs/test_stored_formats.py scripts/test_shell.py search/test_space.py sweepfile/test_file.py \
	sweepfile/test_init.py sweepfile/test_packs.py verdict/test_trust.py

.PHONY: demo quick test test-libtpu lint pins

demo: $(VENV)/.demo
	$(BIN)/mxtune sweep $(DEMO)

quick: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(addprefix tests/,$(QUICK)) $(ARGS)

# Three workers, even on two cores, since many tests wait on a launcher.
test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 3 --dist loadfile $(ARGS)

# The only target that installs libtpu, which comes under Google Cloud's terms. It has an environment of its own.
test-libtpu:
	$(MAKE) VENV=$(VENV)-libtpu $(VENV)-libtpu/.dev
	$(VENV)-libtpu/bin/pip install --quiet -e '.[emulate]'
	$(VENV)-libtpu/bin/pip install --quiet --no-deps --upgrade --target .rigs/libtpu-0.0.42.1 libtpu==0.0.42.1
	$(VENV)-libtpu/bin/python -m pytest -n 3 --dist loadfile -m libtpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pins: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager -e '.[xprof,ray,dev]'
	$(BIN)/pip freeze --exclude-editable >.ci/pins.txt

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[xprof,ray,dev]'
	@touch $@ $(VENV)/.demo

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "mxtune needs Python 3.11 or later; name one, as in: make PYTHON=python3.12" >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)
