PYTHON ?= python3
BIN := .venv/bin
RESULTS := $(patsubst %/scores,%,$(wildcard results/*/scores))
SUITES := $(basename $(notdir $(wildcard prompts/sandbox*.toml)))

.PHONY: run test test-slow lint docs gpu-check wheel-check leaderboard results nightly nightly-scores

run: .venv/installed
	$(BIN)/eraselab run

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache

# The reference pages are written from the code. A broken link or anchor fails the build.
docs: .venv/installed-dev
	$(BIN)/python docs/reference/generate.py
	rm -rf build/pages && mkdir -p build/pages
	tar c *.md LICENSE CITATION.cff docs results/*.csv results/*/*.csv results/*/*.md | tar x -C build/pages
	$(BIN)/zensical build --clean --strict

# All that only a GPU can show.
GPU_CHECK ?= runs/gpu-check.csv
gpu-check: .venv/installed
	HF_HUB_OFFLINE=1 $(BIN)/python -m eraselab.timing.gpu_check $(GPU_CHECK)

# Data files drop out of a wheel silently, so build one from the committed files and run it elsewhere.
wheel-check: .venv/installed
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(BIN)/pip install -q --no-deps --target "$$work/site" "git+file://$(CURDIR)"; \
	cd "$$work"; export PYTHONPATH="$$work/site"; \
	"$(CURDIR)/$(BIN)/python" -c 'import eraselab.methods as m, sys; assert m.__file__.startswith(sys.argv[1])' "$$work"; \
	"$(CURDIR)/$(BIN)/python" -m eraselab plan fine-grained > /dev/null; \
	"$(CURDIR)/$(BIN)/python" -m eraselab run sandbox-control -m retrained -m uce -a prompt --limit 8 --against sandbox-control; \
	grep -q 'compared on a subset' runs/sandbox-control/leaderboard.md; \
	"$(CURDIR)/$(BIN)/python" -m eraselab leaderboard sandbox-robustness --out shipped > /dev/null; \
	cmp shipped/leaderboard.csv "$(CURDIR)/results/sandbox-robustness/leaderboard.csv"

# Rebuild the committed tables from the committed scores.
leaderboard: .venv/installed
	for folder in $(RESULTS); do $(BIN)/eraselab leaderboard $$folder > /dev/null || exit; done

# Measure the committed scores again, which takes hours on two cores.
results: .venv/installed
	for suite in $(SUITES); do $(BIN)/eraselab run $$suite --out results/$$suite || exit; done
	$(MAKE) nightly-scores NIGHTLY=results/nightly

NIGHTLY ?= runs/nightly
nightly-scores: .venv/installed
	rm -rf $(NIGHTLY)
	$(BIN)/eraselab run sandbox-editing -c fox -c robot -a prompt -a ledits --out $(NIGHTLY) || [ $$? = 3 ]
	$(BIN)/eraselab run tests/nightly-many.toml --out $(NIGHTLY) || [ $$? = 3 ]

nightly: nightly-scores
	$(BIN)/eraselab check $(NIGHTLY) --against results/nightly

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/installed
