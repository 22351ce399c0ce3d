BIN := .venv/bin
# The tests start hundreds of processes, which would each compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo install test test-slow test-next test-vm test-pulp test-s3 chaos bench corpus lock dev

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 11

demo: install ## build and publish the example
	@$(BIN)/python scripts/demo.py

install: ## install what rpmsmith needs, and rpmsmith into .venv
	@python3 scripts/install.py run

dev: ## install the test services and tools too
	@python3 scripts/install.py dev

test: dev ## lint, check the types and run the tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 3 -m "not slow"

test-slow: dev ## the slower tests of injected faults, outages and several hosts
	$(BIN)/pytest -q -n 3 -m slow

test-next: ## run all tests in a Debian sid root; ARGS="-k dnf" goes to pytest
	@python3 scripts/install.py next
	python3 scripts/sid.py -q -n 3 $(ARGS)

test-vm: ## create an image, and build in a real virtual machine
	@python3 scripts/install.py vm
	$(BIN)/pytest -q tests/vm

test-pulp: ## install Pulp into .venv-pulp, and test against it; ARGS goes to pytest
	@python3 scripts/install.py pulp
	$(BIN)/pytest -q -o timeout_func_only=true tests/pulp $(ARGS)

test-s3: dev .s3-tools ## install SeaweedFS, and test publishing to it; ARGS goes to pytest
	$(BIN)/pytest -q tests/s3 $(ARGS)

.s3-tools:
	micromamba create -y -q -p $(CURDIR)/$@ --override-channels -c conda-forge seaweedfs rclone

chaos: dev ## 200 builds under random kills and a full disk; SEED=N sets the random seed
	$(BIN)/python -m tests.chaos --seed $(or $(SEED),1)

bench: .s3-tools ## compare with the standard tools; ONLY="overhead scale" selects benchmarks
	@python3 scripts/install.py bench
	$(BIN)/python -m benchmarks $(ONLY)

corpus: dev ## sign and index a copy of every RPM below DIR=...
	$(BIN)/python -m tests.corpus "$(or $(DIR),$(error name a directory with DIR=...))"

COMPILE := uv pip compile -q --universal --python-version $(file <.python-version) --no-header --no-annotate --upgrade
lock: ## pin the latest release of each Python package; needs uv
	$(COMPILE) pyproject.toml --extra bench -o requirements/bench.txt
	$(COMPILE) pyproject.toml --extra dev -c requirements/bench.txt -o requirements/dev.txt
	$(COMPILE) pyproject.toml --extra build -c requirements/bench.txt -o requirements/run.txt
	$(COMPILE) --group pulp-server -o requirements/pulp.txt
