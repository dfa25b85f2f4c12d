# Set-up and checks. The pipeline's targets (`make help`) come from the file that `aptdet init` hands out.

PYTHON ?= python3
CHECKOUT := $(patsubst %/,%,$(dir $(lastword $(MAKEFILE_LIST))))

ifeq ($(filter install test lint man,$(MAKECMDGOALS)),)
APTDET ?= $(or $(wildcard $(CHECKOUT)/.venv/bin/aptdet),aptdet)
include $(CHECKOUT)/aptdet_cli/pipeline/Makefile
else
BIN := $(if $(wildcard .venv/bin/python),.venv/bin/)
.PHONY: install test lint man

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
endif
