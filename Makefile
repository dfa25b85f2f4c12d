# Set-up and checks. The pipeline's targets (`make help`) come from the file that `aptdet init` hands out.

PYTHON ?= python3
CHECKOUT := $(patsubst %/,%,$(dir $(lastword $(MAKEFILE_LIST))))

ifeq ($(filter install test lint man gpu-check,$(MAKECMDGOALS)),)
APTDET ?= $(or $(wildcard $(CHECKOUT)/.venv/bin/aptdet),aptdet)
include $(CHECKOUT)/aptdet_cli/pipeline/Makefile
else
BIN := $(if $(wildcard .venv/bin/python),.venv/bin/)
.PHONY: install test lint man gpu-check

install:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --editable '.[dev]'

test:
	OMP_NUM_THREADS=1 $(BIN)python -m pytest --numprocesses 2 --dist loadfile

lint:
	$(BIN)ruff check
	$(BIN)ruff format --check
	$(BIN)mypy

man:
	$(BIN)python man/generate.py

gpu-check:
	$(BIN)python -m benchmarks.gpu_check $(OPTIONS) $(if $(IMAGES),"$$IMAGES")
endif
