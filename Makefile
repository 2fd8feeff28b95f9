# Each target first sets up whatever it needs in .environment/.
ENVIRONMENT := .environment
PYTHON := $(ENVIRONMENT)/bin/python
PIP := $(PYTHON) -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint wheel bench targets ipopt clean

## demo     solve HS071 and a real power grid
demo: $(ENVIRONMENT)/.extra-examples ipopt
	$(PYTHON) examples/demo.py

## test     run the tests; ARGS="-k name" goes to pytest
test: $(ENVIRONMENT)/.extra-test ipopt
	$(PYTHON) -m pytest --numprocesses=auto --maxprocesses=4 $(ARGS)

## lint     check formatting, types and the direction of imports
lint: $(ENVIRONMENT)/.extra-dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(ENVIRONMENT)/bin/lint-imports

## wheel    build the wheel in dist/ and solve a problem with it in an empty environment
wheel: $(ENVIRONMENT)/.extra-dev
	rm -rf dist
	$(PYTHON) -m build --quiet
	PYTHON_FALLBACK=$(abspath $(PYTHON)) bash scripts/try_install.sh dist/*.whl

## bench    time whole solves, MPC steps, batches and callbacks beside the peers; rewrites the tables and the chart
bench: $(ENVIRONMENT)/.extra-bench $(ENVIRONMENT)/.peers-batches ipopt
	$(PYTHON) -m benchmarks.headline --write

## targets  run every other benchmark, printing each figure beside its target
targets: $(ENVIRONMENT)/.extra-bench $(ENVIRONMENT)/.peers-curvlinops ipopt
	$(PYTHON) -m benchmarks

## clean    delete the environment and everything built
clean:
	rm -rf $(ENVIRONMENT) build dist nlpbridge.egg-info

# Checked on every run, so that an IPOPT installed later is picked up.
ipopt: $(ENVIRONMENT)/.extra-examples
	@bash scripts/find_ipopt.sh $(PYTHON)

$(ENVIRONMENT)/.created:
	rm -rf $(ENVIRONMENT)
	bash scripts/create_environment.sh $(abspath $(ENVIRONMENT))
	@touch $@

$(ENVIRONMENT)/.extra-%: pyproject.toml $(ENVIRONMENT)/.created
	$(PIP) --editable ".[$*]"
	@touch $@

$(ENVIRONMENT)/.peers-%: benchmarks/%.txt $(ENVIRONMENT)/.created
	$(PIP) --no-deps --requirement $<
	@touch $@

# The set-up steps all write to one environment.
.NOTPARALLEL:
