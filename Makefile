PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
OUT ?= runs/gpu
BIN := $(VENV)/bin
LENS := $(VENV)/lens
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
OLDEST := $(VENV)/oldest
# These depend on the insides of transformers, so they also run on its oldest releases.
MODEL_TESTS := tests/architectures/test_conformance.py tests/architectures/test_loaded_models.py \
	tests/hooks/test_generate.py tests/hooks/test_editing.py tests/hooks/test_hazards.py \
	tests/execution/test_planner.py tests/execution/shortcuts/test_shortcuts.py \
	tests/execution/shortcuts/test_assumptions.py tests/execution/passes/test_gpu_step.py
# These use the other dependencies, so they also run on the oldest of those.
DEPENDENCY_TESTS := tests/cli/test_models.py tests/example_files/test_formats.py tests/saving \
	tests/results/test_intervals.py tests/analysis/circuits/test_edges.py
PARALLEL := --numprocesses=logical --dist=worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

.PHONY: demo docs test test-all benchmark gpu

demo: $(VENV)/.runtime
	$(BIN)/python -m recipes.ioi

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) -m "not slow and not pretrained"

# Plugins are off in the last run, because that of the newer huggingface_hub would not load.
test-all: test docs $(VENV)/.oldest $(VENV)/.transformers-5.0
	$(PYTEST) -m "slow or pretrained"
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest $(PARALLEL) -m "not pretrained" $(MODEL_TESTS) $(DEPENDENCY_TESTS)
	PYTHONPATH=$(VENV)/transformers-5.0 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin -m "not pretrained" $(MODEL_TESTS)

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

$(VENV)/.oldest: pyproject.toml constraints-oldest.txt | $(VENV)/.runtime
	$(BIN)/python -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --no-compile --constraint constraints-oldest.txt --editable . \
		$$(grep -E '^(torch|bitsandbytes|hypothesis|pytest|pytest-xdist)==' constraints.txt) \
		datasets==3.6.0 peft==0.18.0
	touch $@

$(VENV)/.transformers-5.0: $(VENV)/.runtime
	$(BIN)/python -m pip install --upgrade --target $(VENV)/transformers-5.0 transformers==5.0.0 huggingface-hub==1.33.0 kernels==0.10.5
	touch $@
