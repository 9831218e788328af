"""`loadstone serve`, and vLLM and Aphrodite, which have its flags with other defaults."""

import re
from dataclasses import replace

from loadstone.checkpoint import printable
from loadstone.cli.cluster_flags import KEY_VARIABLES
from loadstone.cli.command import Command, Flag, Verdict, refused
from loadstone.cli.engine_flags import MODEL, VLLM_FLAGS
from loadstone.cli.launch import Program
from loadstone.cli.line import Line
from loadstone.cli.programs.common import EVERY_ADDRESS, LEAVE_IT_OUT, OWN_SECTIONS, add_entry, drop_if
from loadstone.cli.programs.devices import gpu_ids, use_only
from loadstone.cli.programs.vllm_cluster import BACKEND_FLAGS, choose_backend
from loadstone.cli.programs.vllm_older import OLDER
from loadstone.cli.programs.vllm_table import PINNED
from loadstone.cli.speculation_flags import OLDER_DRAFT_FLAGS, SPECULATION_FLAGS
from loadstone.cli.values import json_object, number, whole_number

_REWRITTEN = [
    Flag("--model", "MODEL", "the same as MODEL"),
    Flag("--config", "FILE", "read flags from this YAML file; those on the line come first"),
    Flag("--hf-token", "TOKEN", "for the hub (default: $HF_TOKEN, or the saved one)", bare=True, to="HF_TOKEN"),
    Flag("--device-ids", "N,...", "use only these GPUs, given by number or UUID", gpu_ids),
    Flag("--rope-scaling", "JSON", "replace the config's rope_scaling", json_object),
    Flag("--rope-theta", "X", "replace the config's rope_theta", number),
]
_PARTLY_TAKEN = [
    Flag("--tokenizer-revision", "NAME", "must be the model's"),
    Flag("--structured-outputs-config", "JSON", "its reasoning_parser is taken", json_object),
]
_ONE_REVISION = Verdict(
    "the tokenizer is read from the model's revision, or from main with --tokenizer",
    "Download that revision, and give its folder to --tokenizer.",
)
_OTHER_METHODS = re.compile(r"eagle\d?|medusa|mlp_speculator|suffix|dflash|dspark|(\w+_)?mtp")


def _fall_back_on_lookup(line: Line) -> None:
    """A method of guessing changes no result, so one that only vLLM has is no reason to refuse its line."""
    given = line.given
    method = given.get("spec_method", given.get("speculative_config", {}).get("method"))
    if isinstance(method, str) and _OTHER_METHODS.fullmatch(method):
        flags = [*SPECULATION_FLAGS, *OLDER_DRAFT_FLAGS]
        for key in (flag.key for flag in flags if flag.key in given and flag.key != "speculation"):
            line.without_effect(line.source(key), "the only methods are ngram, which is the default, and draft_model")
            del given[key]


def _adjust(line: Line) -> None:
    given = line.given
    drop_if(line, HF_TOKEN=[True])
    if "device_ids" in given:
        use_only(line, "device_ids", given.pop("device_ids"))
    choose_backend(line)
    _fall_back_on_lookup(line)
    for key in ("rope_scaling", "rope_theta"):
        if key in given:
            add_entry(line, "hf_overrides", key, given.pop(key))
    usual = "main" if "tokenizer" in given else given.get("revision", "main")
    if given.pop("tokenizer_revision", usual) != usual:
        line.refuse(line.source("tokenizer_revision"), _ONE_REVISION)
    for name, value in given.pop("structured_outputs_config", {}).items():
        source = f"--structured-outputs-config.{printable(name)}"
        if name == "reasoning_parser":
            given.setdefault(name, value or "auto")
        elif name == "backend":
            line.without_effect(source, "constraints always run on llguidance")
        elif value:
            line.refuse(source, Verdict("constraints have no settings for the whole server", LEAVE_IT_OUT))


_COMMAND = Command(
    name="serve",
    description=(
        "Answers over HTTP. It takes every flag of vllm serve, and these have an effect.\n"
        "--help=all also lists those that have none or are refused."
    ),
    operands=[replace(MODEL, required=False)],
    sections={**OWN_SECTIONS, "other ways to give those": _REWRITTEN},
    examples=["loadstone serve ./model.gguf --port 8080 --served-model-name qwen"],
    unlisted=[*VLLM_FLAGS, *_PARTLY_TAKEN, *BACKEND_FLAGS, *PINNED, *OLDER],
    variables={"VLLM_API_KEY": "--api-key", **KEY_VARIABLES},
    blanks=["", "None"],
)
SERVE = Program(_COMMAND, adjust=_adjust)


def _gibibytes(text: str) -> int | None:
    return whole_number(text) << 30 or None


def _imitating(name: str, own: list[Flag], prefix: str) -> Command:
    """`own` comes before our flags of the same name. `prefix` is that of its variables."""
    # Only a variable: a name without dashes cannot be typed as a flag.
    space = Flag(
        f"{prefix}_CPU_KVCACHE_SPACE", "N", "--kv-cache-memory-bytes in GiB", _gibibytes, to="kv_cache_memory_bytes"
    )
    names = {flag.name for flag in own}
    listed = {title: [flag for flag in flags if flag.name not in names] for title, flags in _COMMAND.sections.items()}
    return replace(
        _COMMAND,
        name=name,
        description=f"{_COMMAND.description}\nUnlike loadstone serve, it listens on every address by default.",
        sections=listed,
        examples=[f"loadstone {name} ./model.gguf --host 127.0.0.1 --port 8080"],
        unlisted=[*_COMMAND.unlisted, space, *own],
        variables={f"{prefix}_API_KEY": "--api-key", space.name: space.name, **KEY_VARIABLES},
        abbreviations=True,
    )


VLLM = Program(
    _imitating(
        "vllm serve",
        refused("vLLM's gRPC services are not served", "Leave it out, and use /v1/completions.", "--grpc-port="),
        "VLLM",
    ),
    {"host": EVERY_ADDRESS, "seed": 0, "allowed_origins": ()},
    _adjust,
)

APHRODITE = Program(
    _imitating(
        "aphrodite run",
        [
            Flag("--api-keys", "KEY", "the same as --api-key", many=True, to="api_key"),
            Flag("--context-shift", None, "the same as --enable-prefix-caching", to="enable_prefix_caching"),
            Flag("-gmu", "X", "the same as --gpu-memory-utilization", number, to="gpu_memory_utilization"),
        ],
        "APHRODITE",
    ),
    {"host": EVERY_ADDRESS, "port": 2242, "seed": 0, "metrics_prefix": "aphrodite"},
    _adjust,
)
