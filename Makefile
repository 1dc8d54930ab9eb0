PYTHON ?= python3
VENV ?= .venv
# CUDA=12 or CUDA=13 installs JAX for an NVIDIA GPU.
GPU = $(if $(CUDA),cuda$(CUDA))
BIN = $(VENV)/bin
comma = ,
# Most installed modules are never imported, so each is compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs notebooks check-device

demo: $(VENV)/core$(GPU)
	$(BIN)/cbwk paper --out results/demo-$$(date +%Y%m%d-%H%M%S) $(if $(DATA),--data "$(DATA)")

# Workers share a GPU, so none may claim most of its memory at the start.
test: $(VENV)/dev$(GPU)
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(OPTIONS)

test-all:
	$(MAKE) test OPTIONS=--thorough

lint: $(VENV)/dev$(GPU)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev$(GPU)
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/dev$(GPU)
	$(BIN)/python notebooks/refresh.py

check-device: $(VENV)/peers$(GPU)
	$(if $(CUDA),$(BIN)/python -m pip install -q -c constraints.txt "cupy-cuda$(CUDA)x")
	-$(BIN)/cbwk doctor --full --out results/doctor-$$(date +%Y%m%d-%H%M%S).json
	$(MAKE) test-all
	$(BIN)/python -m experiments.speed.$(if $(CUDA),gpu,simulators)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core$(GPU): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".$(if $(GPU),[$(GPU)])"
	touch $@

$(VENV)/dev$(GPU) $(VENV)/peers$(GPU): $(VENV)/%$(GPU): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e ".[$*$(if $(GPU),$(comma)$(GPU))]"
	touch $@
