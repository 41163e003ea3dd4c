PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs examples notebooks release-check bench

demo: $(VENV)/.with-test
	$(BIN)/bayes-fmri demo

# One BLAS thread per worker: the workers already fill the cores.
test: $(VENV)/.with-test
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.with-dev
	$(BIN)/mkdocs build --strict

examples: $(VENV)/.with-dev
	$(BIN)/python -m benchmarks.examples README.md docs/*.md

notebooks: $(VENV)/.with-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.notebooks notebooks/*.ipynb

release-check: $(VENV)/.with-dev
	$(BIN)/python -m build --wheel
	.ci/install-and-demo $(PYTHON) "$$(ls -t $(CURDIR)/dist/*.whl | head -n 1)"
	.ci/install-and-demo $(PYTHON) "git+file://$(CURDIR)"

bench: $(VENV)/.with-bench
	for script in models/speed_*.py mining/speed_*.py; do \
		PATH="$(abspath $(BIN)):$$PATH" python -m $$(echo $${script%.py} | tr / .) || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp per extra, so that pip runs again only when the requirements change.
$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
