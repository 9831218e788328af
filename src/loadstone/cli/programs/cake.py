"""cake: `cake-cli` of its oldest releases, then `cake master` and `cake worker`, then `cake serve` and `cake run`."""

from argparse import ArgumentTypeError
from dataclasses import replace
from functools import partial

from loadstone.cli.cluster_flags import CLUSTER_FLAGS
from loadstone.cli.command import Flag, Operand, flags_in, no_effect, refused
from loadstone.cli.engine_flags import MODEL
from loadstone.cli.launch import Program
from loadstone.cli.line import Line
from loadstone.cli.programs.cake_worker import WORKER_FLAGS, worker_settings
from loadstone.cli.programs.common import EVERY_ADDRESS, ONLY_TEXT, OWN_OFFLOAD, imitation
from loadstone.cli.programs.devices import cake_device
from loadstone.cli.server_flags import SERVER_SECTIONS
from loadstone.cli.values import number, text_argument, whole_number
from loadstone.cluster.home.settings import WorkerSettings


def _address(text: str) -> dict[str, str | int]:
    host, _, port = text.rpartition(":")
    if not host:
        raise ArgumentTypeError(f"needs HOST:PORT, such as 127.0.0.1:8080, but got {text!r:.120}")
    return {"host": host, "port": whole_number(port)}


_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
_DISCOVERY = ("min_workers", "discovery_timeout")
_FLAGS = [
    Flag("--model", "MODEL", MODEL.help),
    Flag("--api", "HOST:PORT", "serve here; without it, one prompt is answered", _address),
    Flag("--prompt", "TEXT", "that prompt", text_argument),
    Flag("--system-prompt", "TEXT", "for that prompt, or for chats that bring none", text_argument),
    Flag("--seed", "N", "make sampling repeatable", whole_number),
    Flag("--sample-len", "N", "the longest answer", whole_number, "-n", aliases=["--max-tokens"], to="max_tokens"),
    Flag("--temperature", "X", "0 always takes the most likely token", number),
    Flag("--top-p", "X", "keep the most likely tokens, up to this total probability", number),
    Flag("--top-k", "N", "keep this many of the most likely tokens", whole_number),
    Flag("--repeat-penalty", "X", "above 1, discourage recent tokens", number, to="repetition_penalty"),
    Flag("--repeat-last-n", "N", "how many tokens are recent", whole_number, to="repetition_penalty_range"),
    Flag("--cpu", None, "use no GPU"),
    Flag("--device", "N", "the GPU's number, or a name such as mps (default: the first that works)", cake_device),
    Flag("--dtype", "f16|bf16|f32", "of weights and products on a GPU", lambda text: _DTYPES.get(text, text)),
    *(flag for flag in CLUSTER_FLAGS if flag.key in ("topology", "cluster_key", *_DISCOVERY)),
    *WORKER_FLAGS,
]
_OTHERS = [
    *no_effect(OWN_OFFLOAD, "--expert-offload"),
    *no_effect("the checkpoint names its architecture", "--text-model-arch="),
    *refused(ONLY_TEXT, "Keep cake for this model.", "--model-type=text-model"),
    *refused("the web page has no password of its own", "Use --api-key, which guards the routes too.", "--ui-auth="),
]
_DEFAULTS = {
    "generation_config": "vllm",
    "seed": 299792458,
    "any_model_name": True,
    "repetition_penalty": 1.1,
    "repetition_penalty_range": 128,
}


def _worker(line: Line, usual_address: str | None = None) -> WorkerSettings | None:
    if line.given.pop("cpu", False):  # Which comes before --device, for a master too.
        line.given["device"], line.origins["device"] = "cpu", line.origins["cpu"]
    return worker_settings(line, usual_address)


def _adjust_master(line: Line) -> None:
    given = line.given
    given.pop("mode", None)
    if "model" not in given and "cluster_key" in given and line.is_whole:
        line.faults.append("A master needs a model. A worker is started with: loadstone cake run --cluster-key KEY")
        line.is_whole = False
    for key in ("name", "address", "join"):
        if given.pop(key, None) is not None:
            line.without_effect(line.source(key), "only a worker has that")
    if "topology" in given:
        if given.pop("min_workers", None) is not None:
            line.without_effect(line.source("min_workers"), "the topology names the workers")
    elif "cluster_key" in given:
        given.setdefault("discovery_timeout", 10)
    else:
        for key in filter(given.__contains__, _DISCOVERY):
            line.without_effect(line.source(key), "without --cluster-key or --topology, no workers are looked for")
            del given[key]


def _adjust(line: Line) -> None:
    given = line.given
    if given["repetition_penalty_range"] == 0:  # Which is no token for cake, and all of them here.
        given["repetition_penalty"] = 1.0
    _adjust_master(line)
    if "api" in given:
        given |= given.pop("api") | {key: given[key] for key in ("host", "port") if key in given}
        if given.pop("prompt", None) is not None:
            line.without_effect(line.source("prompt") or "PROMPT", "with --api, prompts come from clients")
        return
    # cake uses these two only when it answers once.
    given.setdefault("prompt", "The sky is blue because ")
    given.setdefault("system_prompt", "You are a helpful AI assistant.")
    for flag in flags_in(SERVER_SECTIONS):
        if flag.key not in ("system_prompt", "request_defaults") and (source := line.source(flag.key)):
            line.without_effect(source, "without --api, nothing is served")


def _program(name: str, example: str, operands: list[Operand], **defaults: object) -> Program:
    command = imitation(name, _FLAGS, _OTHERS, example, operands, variables={"CAKE_CLUSTER_KEY": "--cluster-key"})
    return Program(command, _DEFAULTS | defaults, _adjust, worker=_worker)


_MODEL, _PROMPT = replace(MODEL, required=False), Operand("prompt", "what to ask", required=False)

CLI = _program("cake-cli", "--model ./model --api 127.0.0.1:8080", [], mode="master", max_tokens=100)
CLI = replace(CLI, worker=partial(_worker, usual_address="127.0.0.1:10128"))
MASTER = _program("cake master", "--model ./model --api 127.0.0.1:8080", [], mode="master", max_tokens=2048)
WORKER = _program("cake worker", "--cluster-key KEY --name laptop", [], mode="worker")
RUN = _program("cake run", './model "Why is the sky blue?"', [_MODEL, _PROMPT], max_tokens=2048)
SERVE = _program("cake serve", "./model", [_MODEL], max_tokens=2048, api={"host": EVERY_ADDRESS, "port": 8080})
