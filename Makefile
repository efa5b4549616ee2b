PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint types format

demo: $(READY)
	$(BIN)/liverange analyze examples/encoder.onnx --dim batch=8 --dim seq=512 --device t4-16gb

test: $(READY)
	$(BIN)/python -m pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow package-dir, so it gets a copy laid out as the package installs.
types: $(READY)
	@stage=$$(mktemp -d) && trap 'rm -rf $$stage' EXIT && \
	cp -r planner $$stage/liverange && cp -r ir frontends $$stage/liverange/ && \
	MYPYPATH=$$stage $(BIN)/mypy -p liverange

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	touch $@
