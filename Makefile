PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. For another: make test TORCH=torch==2.16.0
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin

.PHONY: run quick test lint soak zoo gpu

run: $(VENV)/.run
	$(BIN)/python -m trainkit recipe=recsys

quick: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 -m "not slow and not gpu"

test: $(VENV)/.test
	$(BIN)/python -m compileall -q trainkit recipes
	$(BIN)/python -m pytest -n 2 --dist loadgroup
	if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then $(BIN)/python -m pytest -m gpu; fi

soak: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

zoo: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m zoo $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The benchmarks print their table even if a test fails, since both are worth sending in.
gpu: $(VENV)/.test
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a CUDA card.')"
	$(BIN)/python -m pytest -m gpu; tests=$$?; $(BIN)/python benchmarks/gpu.py && exit $$tests

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.test: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e ".[test,lightning,lora,optuna,s3,slurm]"
	touch $@ $(VENV)/.run
