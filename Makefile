PYTHON ?= python3
BIN := .venv/bin
# Named, so that whatever else lies in a checkout is not linted.
SOURCES := pyproject.toml benchmarks devtools docs examples src tests

# Tests start many Pythons, and without bytecode each would compile Ulna's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint

demo: .venv/.base
	$(BIN)/ulna run examples/shapes/shapes_int8.tflite examples/shapes/sample.png \
		--labels examples/shapes/labels.txt

test: .venv/.test
	$(BIN)/pytest -n 2 --durations 30 -m "not slow"

test-slow: .venv/.test
	$(BIN)/pytest -n 2 --durations 30 -m slow

lint: .venv/.lint
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@

.venv/.lint: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	@touch $@ .venv/.test
