"""DistServe's server, and the converter whose output that reads."""

from collections.abc import Sequence

from loadstone.cli.cluster_flags import PARALLEL_FLAGS
from loadstone.cli.command import Command, Flag, given_among, no_effect, refused
from loadstone.cli.console import note
from loadstone.cli.engine_flags import MODEL
from loadstone.cli.flags import read_line
from loadstone.cli.launch import Program
from loadstone.cli.line import Line
from loadstone.cli.programs.common import INTERNAL, OWN_CACHE_SIZE, imitation
from loadstone.cli.values import choice, number, whole_number
from loadstone.engine.settings import WITHOUT_EFFECT

_FLAGS = [
    Flag("--model", "MODEL", MODEL.help),
    Flag("--tokenizer", "MODEL", "take the tokenizer from here"),
    Flag("--host", "ADDRESS", "where to listen (default: localhost)"),
    Flag("--port", "N", "0 picks a free one (default: 8000)", whole_number),
    Flag("--seed", "N", "make sampling repeatable (default: 0)", whole_number),
    Flag("--gpu-memory-utilization", "X", "the share of each GPU's memory to use", number),
    Flag("--decoding-max-batch-size", "N", "most answers at once", whole_number, to="max_num_seqs"),
    Flag("--context-max-tokens-per-batch", "N", "most tokens in one step", whole_number, to="max_num_batched_tokens"),
    *(
        Flag(
            f"--{stage}-{kind}-parallel-size",
            "N",
            f"{what} for {side}",
            whole_number,
            to=f"{side}_{kind}_parallel_size",
        )
        for stage, side in (("context", "prefill"), ("decoding", "decode"))
        for kind, what in (("tensor", "workers that share each layer"), ("pipeline", "stages"))
    ),
]
_OTHERS = [
    *no_effect(
        "both sides are limited by --decoding-max-batch-size and --context-max-tokens-per-batch",
        "--context-max-batch-size= --decoding-max-tokens-per-batch=",
    ),
    *no_effect(OWN_CACHE_SIZE, "--gpu-mem-size-gb="),
    *no_effect(
        INTERNAL,
        """--block-size= --max-num-blocks-per-req= --swap-space= --context-sched-policy= --decoding-sched-policy=
        --profiler-data-path= --decoding-profiling-file= --decoding-proactive-offloading --decoding-use-skip-join
        --decoding-num-min-free-blocks-threshold= --decoding-num-queues-for-prediction=""",
    ),
    *no_effect(WITHOUT_EFFECT["trust_remote_code"], "--trust-remote-code"),
    *refused("only real weights are run", "Leave it out, and give a model.", "--use-dummy-weights --simulator-mode"),
]


def _adjust(line: Line) -> None:
    if given_among(PARALLEL_FLAGS, line.given):
        line.given.setdefault("prefill_workers", 1)
    else:
        line.remark(
            "One engine does both prefill and decode. To give each its own workers, as DistServe does, "
            "add --prefill-workers 1 --decode-workers 1, or any of its parallel sizes."
        )


SERVER = Program(
    imitation(
        "python distserve/api_server/distserve_api_server.py", _FLAGS, _OTHERS, "--model ./model", abbreviations=True
    ),
    {"host": "localhost", "seed": 0, "any_model_name": True, "generation_config": "vllm"},
    _adjust,
)

_CONVERTER = Command(
    name="python distserve/downloader/converter.py",
    description="Writes a model as safetensors, with loadstone convert. The server needs no conversion.",
    operands=[],
    sections={
        "flags": [
            Flag("--input", "MODEL", "a folder, a file or a pattern of files", many=True),
            Flag("--output", "FOLDER", "where to write"),
            Flag("--dtype", "TYPE", "float16 (the default) or float32", choice(float16="F16", float32="F32")),
        ]
    },
    examples=["loadstone python distserve/downloader/converter.py --input './old/*.bin' --output ./new"],
    unlisted=no_effect("the checkpoint names its architecture", "--model="),
    abbreviations=True,
)


def convert(words: Sequence[str]) -> None:
    line = read_line(_CONVERTER, words, {})
    line.faults += [f"--{key} is required." for key in ("input", "output") if key not in line.origins]
    line.require_no_faults()
    for text in line.notes:
        note(text)

    from loadstone.cli.convert import main  # The server needs none of the writers.

    main(["--type", line.given.get("dtype", "F16"), "--", *line.given["input"], line.given["output"]])
