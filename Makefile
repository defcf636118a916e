PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: help train test lint bench

help:  ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

train: $(VENV)/.installed  ## Set up, then train GCLM on the built-in corpus; ARGS="..." adds options
	$(BIN)/python -m lm_lightning fit --config configs/gclm.yaml $(ARGS)

test: $(VENV)/.installed-dev  ## Set up, then run the tests
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev  ## Run ruff on everything and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed .venv-litgpt/.installed  ## Run the benchmarks; keep the machine otherwise idle
	for name in steps decoding growth data fit_overhead time_to_quality; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

# On Linux, PyPI's torch is a CUDA build of several GB. Without a GPU, take a CPU build: one that pip already
# knows of, else PyTorch's own.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(BIN)/pip install -q "$(TORCH)+cpu" 2>/dev/null || \
		$(BIN)/pip install -q "$(TORCH)" --index-url https://download.pytorch.org/whl/cpu; \
	else $(BIN)/pip install -q "$(TORCH)"; fi
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ $(VENV)/.installed

# litgpt pins an older jsonargparse, so it has an environment of its own, which borrows all else from the main one.
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.venv-litgpt/.installed: $(VENV)/.torch
	$(BIN)/python -m venv .venv-litgpt
	$(BIN)/python $(SITE) > "$$(.venv-litgpt/bin/python $(SITE))/main.pth"
	.venv-litgpt/bin/python -m pip install -q --no-deps litgpt==0.5.13 jsonargparse==4.41.0
	touch $@
