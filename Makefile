PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
OUT ?= runs/gpu
BIN := $(VENV)/bin
LENS := $(VENV)/lens
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# These depend on the insides of transformers, so they also run on its oldest supported release.
# Plugins are off there, because that of the newer huggingface_hub would not load.
MODEL_TESTS := tests/architectures/test_conformance.py tests/architectures/test_loaded_models.py \
	tests/hooks/test_generate.py tests/hooks/test_editing.py tests/hooks/test_hazards.py \
	tests/execution/test_planner.py tests/execution/test_shortcuts.py \
	tests/execution/test_assumptions.py tests/execution/test_gpu_step.py
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=logical --dist=worksteal

.PHONY: demo test test-all benchmark gpu

demo: $(VENV)/.runtime
	$(BIN)/python -m recipes.ioi

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) -m "not slow and not pretrained"

test-all: test $(VENV)/.oldest
	$(PYTEST) -m "slow or pretrained"
	PYTHONPATH=$(VENV)/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin $(MODEL_TESTS)

benchmark: $(VENV)/.peers $(VENV)/.lens
	$(BIN)/python -m benchmarks --transformer-lens $(LENS)/bin/python $(ARGS)

# This installs nothing, since a machine with a GPU may have no network. It runs with a PYTHON from
# the command line, or else the environment's if that is built, or else the Python at hand.
gpu:
	$(if $(filter command,$(origin PYTHON)),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON))) \
		-m benchmarks.gpu --device $(DEVICE) --out "$(OUT)" $(ARGS)

$(VENV)/.runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/.peers: $(VENV)/.runtime
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m pip install --no-deps pyreft==0.1.0  # its own pins are of an older transformers
	touch $@

# TransformerLens needs an older transformers. Its environment sees the main one's packages behind
# its own, so that both use one torch.
$(VENV)/.lens: $(VENV)/.runtime
	$(BIN)/python -m venv --clear --without-pip $(LENS)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(LENS)/bin/python $(SITE_PACKAGES))/main.pth"
	grep -v '^transformers==' constraints.txt > $(LENS)/constraints.txt
	$(LENS)/bin/python -m pip install --constraint $(LENS)/constraints.txt transformer-lens==4.5.0 transformers==5.23.0
	touch $@

$(VENV)/.oldest: $(VENV)/.runtime
	$(BIN)/python -m pip install --upgrade --target $(VENV)/oldest transformers==5.17.0 huggingface-hub==1.33.0
	touch $@
