#!/usr/bin/env bash
# Builds a wheel from the last commit by its git URL, and uses it in an empty environment outside the checkout.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$checkout"
env/bin/pip install --quiet wheels/loadstone-*.whl

env/bin/python -c 'import importlib.util as u, sys; sys.exit(any(map(u.find_spec, ["torch", "transformers"])))'
env/bin/python -c 'import loadstone.server'
env/bin/loadstone run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --temperature 0 </dev/null |
  tee answer
grep -q Paris answer
