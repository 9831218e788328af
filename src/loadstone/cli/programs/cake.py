"""cake: `cake-cli` of its older releases, and `cake serve` and `cake run` of the newer."""

from argparse import ArgumentTypeError
from dataclasses import replace

from loadstone.cli.command import Flag, Operand, flags_in, no_effect, refused
from loadstone.cli.engine_flags import MODEL
from loadstone.cli.launch import Program
from loadstone.cli.line import Line
from loadstone.cli.programs.common import EVERY_ADDRESS, NO_CLUSTER, ONE_PROCESS, ONLY_TEXT, imitation
from loadstone.cli.server_flags import SERVER_SECTIONS
from loadstone.cli.values import number, text_argument, whole_number
from loadstone.engine.settings import ON_THE_CPU, WITHOUT_EFFECT


def _address(text: str) -> dict[str, str | int]:
    host, _, port = text.rpartition(":")
    if not host:
        raise ArgumentTypeError(f"needs HOST:PORT, such as 127.0.0.1:8080, but got {text!r:.120}")
    return {"host": host, "port": whole_number(port)}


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
]
_OTHERS = [
    *no_effect(ONE_PROCESS, "--topology= --name= --address= --cluster-key= --discovery-timeout= --min-workers="),
    *no_effect(ON_THE_CPU, "--cpu --device= --expert-offload"),
    *no_effect(WITHOUT_EFFECT["dtype"], "--dtype="),
    *no_effect("the checkpoint names its architecture", "--text-model-arch="),
    *refused(NO_CLUSTER, "Start only the master: it runs every layer.", "--mode=master"),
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


def _adjust(line: Line) -> None:
    given = line.given
    if given["repetition_penalty_range"] == 0:  # Which is no token for cake, and all of them here.
        given["repetition_penalty"] = 1.0
    if "model" not in given and line.source("--cluster-key"):
        line.faults.append(f"With a key and no model this is a worker, and {NO_CLUSTER}.")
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
    return Program(command, _DEFAULTS | defaults, _adjust)


_MODEL, _PROMPT = replace(MODEL, required=False), Operand("prompt", "what to ask", required=False)

CLI = _program("cake-cli", "--model ./model --api 127.0.0.1:8080", [], max_tokens=100)
RUN = _program("cake run", './model "Why is the sky blue?"', [_MODEL, _PROMPT], max_tokens=2048)
SERVE = _program("cake serve", "./model", [_MODEL], max_tokens=2048, api={"host": EVERY_ADDRESS, "port": 8080})
