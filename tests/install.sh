#!/usr/bin/env bash
# Installs the given wheel or folder into an empty environment, and uses it outside the checkout.
set -euo pipefail
package=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "$package"

env/bin/python -c 'import importlib.util as u, sys; sys.exit(any(map(u.find_spec, ["torch", "transformers"])))'
env/bin/python -c 'import loadstone.server.running, loadstone.cli.bench, loadstone.engine.grammar.compiler'
env/bin/python -c 'import importlib.resources as r; r.files("loadstone.server.page").joinpath("index.html").read_text()'
env/bin/loadstone run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --temperature 0 </dev/null |
  tee answer
grep -q Paris answer
env/bin/loadstone run HuggingFaceTB/SmolLM2-135M-Instruct Hi --backend torch </dev/null 2>refusal && exit 1
grep -q "torch is not installed" refusal
