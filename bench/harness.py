"""lm-evaluation-harness scores one model twice: through our server, and with its own transformers back end.

    pip install "lm-eval[api]"
    python bench/harness.py [MODEL]

It fails if a score or a generated text differs.
"""

import argparse
import json
import tempfile
from pathlib import Path

from lm_eval import simple_evaluate
from servers import loadstone_server

# A text, how it goes on, and two ways in which it does not.
FACTS = [
    ("The capital of France is", "Paris", "Berlin", "a kind of cheese"),
    ("The largest planet in the solar system is", "Jupiter", "Mars", "the Moon"),
    ("Water is made of hydrogen and", "oxygen", "carbon", "table salt"),
    ("Romeo and Juliet was written by", "William Shakespeare", "Charles Dickens", "Jane Austen"),
    ("The day after Monday is", "Tuesday", "Sunday", "Friday"),
    ("A spider's number of legs is", "eight", "six", "four"),
    ("Seven times eight is", "56", "54", "64"),
    ("The opposite of hot is", "cold", "warm", "wet"),
    ("The largest city of Brazil is", "São Paulo", "Brasília", "Río de la Plata"),
    ("In Python, the length of a list x is", "len(x)", "x.size()", "length[x]"),
    ("The chemical symbol for gold is", "Au", "Ag", "Gd"),
    ("Anna has a cat.\nBen has a dog.\n\nThe dog belongs to", "Ben", "Anna", "nobody"),
]


def write_tasks(folder: Path) -> list[dict]:
    data = folder / "facts.jsonl"
    data.write_text("".join(json.dumps({"text": text, "endings": endings}) + "\n" for text, *endings in FACTS))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": "text",
    }
    mean = {"aggregation": "mean", "higher_is_better": True}
    choose = {
        "task": "choose",
        "output_type": "multiple_choice",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", **mean}, {"metric": "acc_norm", **mean}],
    }
    write = {
        "task": "write",
        "output_type": "generate_until",
        "doc_to_target": "{{endings[0]}}",
        "generation_kwargs": {"until": ["\n", ".", ","], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "], **mean}],
    }
    return [common | choose, common | write]


def evaluate(back_end: str, arguments: dict, **options) -> tuple[dict[str, float], list[float], list[str]]:
    """The scores, each ending's log-likelihood, and the generated texts."""
    with tempfile.TemporaryDirectory() as folder:
        run = simple_evaluate(back_end, arguments, write_tasks(Path(folder)), bootstrap_iters=0, **options)
    metrics = [("choose", "acc"), ("choose", "acc_norm"), ("write", "exact_match")]
    return (
        {f"{task} {metric}": float(run["results"][task][f"{metric},none"]) for task, metric in metrics},
        [likelihood for sample in run["samples"]["choose"] for likelihood, _ in sample["filtered_resps"]],
        [sample["filtered_resps"][0] for sample in run["samples"]["write"]],
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", help="For the server.")
    given = parser.parse_args()
    threads = ("--threads", given.threads) if given.threads else ()
    with loadstone_server(given.model, "--max-model-len", "2048", *threads) as url:
        arguments = {"model": given.model, "base_url": f"{url}/v1/completions", "tokenizer_backend": "remote"}
        scores, likelihoods, texts = evaluate("local-completions", arguments, batch_size=4)
    reference = evaluate("hf", {"pretrained": given.model, "dtype": "float32"}, device="cpu")

    print(f"{'':20}{'loadstone':>10}{'hf':>10}")
    for name, score in scores.items():
        print(f"{name:20}{score:10.4f}{reference[0][name]:10.4f}")
    gap = max(abs(ours - theirs) for ours, theirs in zip(likelihoods, reference[1], strict=True))
    print(f"Largest difference in {len(likelihoods)} log-likelihoods: {gap:.5f}")
    same = sum(ours == theirs for ours, theirs in zip(texts, reference[2], strict=True))
    print(f"Identical texts: {same} of {len(texts)}")
    return scores != reference[0] or same < len(texts)


if __name__ == "__main__":
    raise SystemExit(main())
