# Each target creates the environment that it needs. VERSION chooses the Python, and with it the stack.
VERSION ?= 3.11
VENV = .venv-$(VERSION)
PEERS = .venv-peers
TESTS ?=

.PHONY: train train-launchpad test lint bench wheel-check

train: $(VENV)/.core
	$(VENV)/bin/acmekit train dqn CartPole-v1 $(ARGS)

train-launchpad:
	$(MAKE) train VERSION=3.10 ARGS="--launcher launchpad --num-actors 2 $(ARGS)"

test: $(VENV)/.dev
	$(VENV)/bin/pytest -n 2 --dist worksteal $(TESTS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.core $(PEERS)/.installed
	$(VENV)/bin/python benchmarks/speed.py --peers-python $(PEERS)/bin/python $(ARGS)

# Trains briefly from a built wheel, away from the checkout.
wheel-check: $(VENV)/.dev
	rm -rf build dist
	$(VENV)/bin/python -m build --wheel
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	scripts/make-env $(VERSION) "$$away/env" dist/*.whl; \
	cd "$$away"; env/bin/acmekit train dqn CartPole-v1 --steps 2000 --out run; env/bin/acmekit eval run --episodes 1

$(VENV)/.core: setup.py
	scripts/make-env $(VERSION) $(VENV) -e .
	touch $@

$(VENV)/.dev: setup.py
	scripts/make-env $(VERSION) $(VENV) -e '.[dev,ray,envs]'
	touch $@ $(VENV)/.core

# With pip, which finds torch's CPU build where its configuration offers one.
$(PEERS)/.installed: benchmarks/peers.txt
	scripts/make-env 3.11 $(PEERS) pip
	$(PEERS)/bin/pip install --quiet -r benchmarks/peers.txt
	touch $@
