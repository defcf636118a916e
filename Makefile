PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
USABLE_TORCH := >= (2, 9)
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"

.PHONY: help train test floors lint bench gpu

help:  ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

train: $(VENV)/.installed  ## Set up, then train GCLM on the built-in corpus; ARGS="..." adds options
	$(BIN)/python -m lm_lightning fit --config configs/gclm.yaml $(ARGS)

test: $(VENV)/.installed-dev  ## Set up, then run the tests
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# Each dependency but torch, pinned to its lower bound in pyproject.toml.
FLOORS = $(shell sed -n '/^dependencies/,/^]/s/^ *"\([a-z0-9.-]*\)[^>]*>=\([0-9.]*\).*/\1==\2/p' pyproject.toml | grep -v ^torch=)

floors:  ## Run the tests on the oldest supported version of each dependency, in an environment of their own
	$(MAKE) test VENV=$(VENV)-floors TORCH=torch==2.9.1 USABLE_TORCH="== (2, 9)" PINS="$(FLOORS)"

lint: $(VENV)/.installed-dev  ## Run ruff on everything; check the types and the imports of the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-dev .venv-litgpt/.installed  ## Run the benchmarks; keep the machine otherwise idle
	for name in configs steps fast_paths decoding growth data fit_overhead time_to_quality finetune dpo distillation; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

gpu: $(VENV)/.installed-dev .venv-litgpt/.installed  ## On one large GPU: run its tests, and measure its targets
	$(BIN)/python -m pytest -n 12 -k "(cuda or gpu or graphs or ops) and not compiled_step"; tests=$$?; \
		$(BIN)/python -m benchmarks.gpu --precision bfloat16 && exit $$tests

# An environment borrows the torch that $(PYTHON) has, because a GPU image's build suits its driver. Otherwise it
# installs $(TORCH). On Linux, PyPI's build includes several GB of CUDA, so a machine without a GPU takes a CPU build.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: this needs Python 3.11 or later, and \
	$(PYTHON) is " + sys.version.split()[0] + ". Name another, as in: make train PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@if $(PYTHON) -c 'import pathlib, torch; \
		assert tuple(map(int, torch.__version__.split(".")[:2])) $(USABLE_TORCH); \
		print(f"import site; site.addsitedir({str(pathlib.Path(torch.__file__).parents[1])!r})")' \
		> $@.pth 2>/dev/null; then \
		echo "Using the torch that $(PYTHON) has"; mv $@.pth "$$($(BIN)/python $(SITE))/borrowed-torch.pth"; \
	elif [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		echo "Installing $(TORCH) for the CPU"; $(BIN)/pip install -q "$(TORCH)+cpu" 2>/dev/null || \
		$(BIN)/pip install -q "$(TORCH)" --index-url https://download.pytorch.org/whl/cpu; \
	else echo "Installing $(TORCH)"; $(BIN)/pip install -q "$(TORCH)"; fi
	@rm -f $@.pth; touch $@

# Naming the installed torch makes pip report a conflict, where it would otherwise replace torch.
INSTALL = $(BIN)/pip install -q $(PINS) \
	"torch==$$($(BIN)/python -c 'from importlib.metadata import version; print(version("torch"))')"

$(VENV)/.installed: pyproject.toml $(VENV)/.torch
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/.torch
	$(INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.installed

# litgpt pins an older jsonargparse, so it has an environment of its own, which borrows the rest from the main one.
.venv-litgpt/.installed: $(VENV)/.torch
	$(BIN)/python -m venv .venv-litgpt
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$(.venv-litgpt/bin/python $(SITE))/main.pth"
	.venv-litgpt/bin/python -m pip install -q --no-deps litgpt==0.5.13 jsonargparse==4.41.0
	touch $@
