PYTHON ?= python3
VENV ?= .venv
MORE = ,prometheus,markup,compression

.PHONY: demo test lint bench

demo: $(VENV)-demo/ready
	$(VENV)-demo/bin/python examples/flask_shop/demo.py

test: $(VENV)-test/ready
	$(VENV)-test/bin/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)-test/ready
	$(VENV)-test/bin/python -m pip install --quiet --group lint
	$(VENV)-test/bin/ruff check .
	$(VENV)-test/bin/ruff format --check .
	$(VENV)-test/bin/mypy

# BENCH names a file in benchmarks/.
BENCH ?= overhead
bench: $(VENV)-bench/ready
	$(VENV)-bench/bin/python benchmarks/$(BENCH).py $(ARGS)

$(VENV)-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[replay,report$(if $(filter demo,$*),,$(MORE))]' --group $*
	touch $@
