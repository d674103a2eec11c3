PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder
# nvidia-smi exits with 6 or 9 when it finds no GPU or no driver, and the shell with 127 without it.
EXTRAS ?= $(if $(filter 6 9 127,$(shell nvidia-smi -L >/dev/null 2>&1; echo $$?)),,[cuda])
INSTALLED := .venv/installed$(if $(EXTRAS),-cuda)

.PHONY: demo test test-slow lint lock

demo: $(INSTALLED)
	$(BIN)/python main.py --mode=train_and_eval

test: $(INSTALLED)
	$(PYTEST)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Pins the latest versions that pyproject.toml allows, for every platform.
lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-annotate --custom-compile-command='make lock' \
		--all-extras --group garden --group dev --output-file constraints.txt pyproject.toml

$(INSTALLED): pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt \
		--editable '.$(EXTRAS)' --group garden --group dev
	touch $@

# uv finds or fetches the Python that .python-version names, whichever one `python3` is.
$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet --disable-pip-version-check uv==0.14.1
