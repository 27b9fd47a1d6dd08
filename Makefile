PYTHON ?= python3
VENV ?= .venv
MODEL ?= starter

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(VENV)/bin/python examples/demo.py "$(MODEL)"

test: $(VENV)/.installed
	$(VENV)/bin/python -m pytest

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@
