PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
LEROBOT_ENV := .venv-lerobot
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-lerobot lint docs

demo: .venv/.installed
	$(BIN)/rlaudit demo

test: .venv/.installed-dev
	$(PYTEST) -m 'not slow'

test-all: .venv/.installed-dev
	$(PYTEST)

test-lerobot: $(LEROBOT_ENV)/.installed
	$(LEROBOT_ENV)/bin/python -c 'import lerobot.policies'
	OMP_NUM_THREADS=1 $(LEROBOT_ENV)/bin/python -m pytest tests/with_lerobot -m 'not slow'

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/mkdocs build

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) -e '.[dev]'
	touch $@

# LeRobot needs Python 3.12 and its own versions of some packages, so it has its own environment.
$(LEROBOT_ENV)/.installed: pyproject.toml constraints.txt
	micromamba create --yes --quiet --prefix ./$(LEROBOT_ENV) --channel conda-forge \
		python=3.12 pytorch-cpu=2.13 'torchvision=*=cpu*' pip
	$(LEROBOT_ENV)/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt \
		-e '.[lerobot]' 'lerobot[dataset]==0.7.1' hypothesis pytest
	touch $@
