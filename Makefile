PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. For another: make test TORCH=torch==2.16.0
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin

.PHONY: run test lint

run: $(VENV)/.run
	$(BIN)/python -m trainkit recipe=recsys

test: $(VENV)/.test
	$(BIN)/python -m compileall -q trainkit recipes
	$(BIN)/python -m pytest -n 2 --dist loadgroup
	if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then $(BIN)/python -m pytest -m gpu; fi

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.test: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e ".[test,transformers,optuna,slurm]"
	touch $@ $(VENV)/.run
