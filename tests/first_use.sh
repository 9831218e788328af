#!/usr/bin/env bash
# Uses the Loadstone on PATH, which was installed without extras. It runs each of the three compiled modules.
set -euo pipefail
model=HuggingFaceTB/SmolLM2-135M-Instruct

python -c 'import importlib.util as u, sys; sys.exit(any(map(u.find_spec, ["torch", "transformers"])))'
python -c 'import loadstone.server.running, loadstone.cli.bench, loadstone.engine.grammar.compiler'
python -c 'import importlib.resources as r; r.files("loadstone.server.page").joinpath("index.html").read_text()'
for flags in "--temperature 0" "--temperature 0.1 --top-k 5 --seed 0 --quantization q8_0"; do
  answer=$(loadstone run $model "What is the capital of France?" --max-tokens 32 $flags </dev/null)
  echo "$answer"
  grep -q Paris <<<"$answer"
done
refusal=$(loadstone run $model Hi --backend torch </dev/null 2>&1) && exit 1
grep -q "torch is not installed" <<<"$refusal"
