"""llama.cpp's llama-server."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from loadstone.cli.cluster_flags import asks_for_several, names_nodes
from loadstone.cli.command import Flag, Verdict
from loadstone.cli.engine_flags import MODEL
from loadstone.cli.launch import Program
from loadstone.cli.line import Line
from loadstone.cli.programs.common import add_entry, drop_if, imitation, variable_for
from loadstone.cli.programs.devices import LLAMA_GPU_FLAGS, choose_llama_devices
from loadstone.cli.programs.llama_speed import SPEED_FLAGS, choose_cache_type, choose_drafts
from loadstone.cli.programs.llama_table import IRREGULAR_VARIABLES, OTHERS
from loadstone.cli.values import (
    chained,
    chat_template,
    choice,
    comma_list,
    file_text,
    json_object,
    number,
    whole_number,
    yes_or_no,
)
from loadstone.errors import RequestError
from loadstone.sampling import llama_cpp

_TYPES: dict[str, Callable[[str], Any]] = {"int": whole_number, "float": number, "bool": yes_or_no, "str": str}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
_FOR_GPUS = Verdict(
    "a model is shared among workers by other flags",
    "Use --pipeline-parallel-size or --topology for layers, and --tensor-parallel-size for rows.",
)


def _overrides(text: str) -> list[tuple[str, Any]]:
    entries = [re.fullmatch(rf"([^=]+)=({'|'.join(_TYPES)}):(.*)", each) for each in comma_list(text)]
    if not all(entries):
        raise ArgumentTypeError(f"needs KEY=TYPE:VALUE, with a TYPE of {', '.join(_TYPES)}, but got {text!r:.120}")
    return [(entry[1], _TYPES[entry[2]](entry[3])) for entry in entries if entry]


def _bias(text: str) -> tuple[int, float]:
    if not (match := re.fullmatch(r"(\d+)([+-].+)", text)):
        raise ArgumentTypeError(f"needs a token id and a signed number, such as 15043+1, but got {text!r:.120}")
    return whole_number(match[1]), number(match[2])


def _keys_in(path: str) -> list[str]:
    if not (keys := file_text(path).split()):  # The server would be open to all.
        raise ArgumentTypeError("the file is empty. Put a key on each line")
    return keys


def _origins(text: str) -> list[str]:
    return [] if text == "localhost" else comma_list(text)  # That means only the server's own page.


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)


def _flag(names: str, metavar: str | None, to: str, read: Callable[[str], Any] = str, **options: Any) -> Flag:
    """Its help is the name of our setting, which the docs describe."""
    name, *aliases = names.split()
    return Flag(name, metavar, options.pop("help", f"sets {to}"), read, aliases=aliases, to=to, **options)


_LIST: dict[str, Any] = {"repeats": True, "join": chained}
_FLAGS = [
    _flag("--model -m", "MODEL", "model", help=MODEL.help),
    _flag("--hf-repo -hf -hfr", "OWNER/NAME[:TAG]", "hf_repo", help="a model on the hub"),
    _flag("--hf-file -hff", "FILE", "hf_file", help="and which of its files"),
    _flag("--hf-token -hft", "TOKEN", "HF_TOKEN"),
    _flag("--offline", None, "offline", help="download nothing"),
    _flag("--override-kv", "KEY=TYPE:VALUE", "hf_overrides", _overrides, repeats=True, join=lambda x: dict(chained(x))),
    _flag("--alias -a", "NAME,...", "served_model_name", comma_list, **_LIST),
    _flag("--host", "ADDRESS", "host", help="where to listen, or a Unix socket that ends in .sock"),
    _flag("--port", "N", "port", whole_number, help="default: 8080"),
    _flag("--api-key", "KEY,...", "api_key", lambda text: text.split(","), **_LIST),
    _flag("--api-key-file", "FILE", "keys_in_file", _keys_in, help="more keys, one on each line", **_LIST),
    _flag("--cors-origins", "ORIGIN,...", "allowed_origins", _origins),
    _flag("--cors-methods", "METHOD,...", "allowed_methods", comma_list),
    _flag("--cors-headers", "NAME,...", "allowed_headers", comma_list),
    _flag("--cors-credentials", None, "allow_credentials"),
    _flag("--ssl-key-file", "FILE", "ssl_keyfile"),
    _flag("--ssl-cert-file", "FILE", "ssl_certfile"),
    _flag("--ctx-size -c", "N", "max_model_len", whole_number, help="tokens of context, shared out among --parallel"),
    _flag("--parallel -np", "N", "max_num_seqs", whole_number),
    _flag("--kv-unified -kvu", None, "kv_unified", opposites=["-no-kvu"], help="give each the whole of --ctx-size"),
    _flag("--kv-unified-per-slot", "N", "slot_context", whole_number, help="the most context for each"),
    _flag("--ubatch-size -ub", "N", "max_num_batched_tokens", whole_number),
    _flag("--threads -t", "N", "threads", whole_number),
    *LLAMA_GPU_FLAGS,
    *SPEED_FLAGS,
    _flag("--cache-prompt", None, "enable_prefix_caching"),
    _flag("--chat-template --chat-template-file", "TEMPLATE", "chat_template", chat_template),
    _flag("--chat-template-kwargs", "JSON", "default_chat_template_kwargs", json_object),
    _flag(
        "--reasoning -rea", "on|off|auto", "thinking", choice(on=True, off=False, auto=None), help="whether to think"
    ),
    _flag("--reasoning-budget", "0|-1", "thinking", choice(**{"0": False, "-1": None}), help="0 is --reasoning off"),
    _flag("--reasoning-effort", "LEVEL", "reasoning_effort", help="sets that variable of the chat template"),
    _flag("--reasoning-format", "FORMAT", "reasoning_parser", choice(auto="auto", deepseek="auto", none="none")),
    _flag("--n-predict --predict -n", "N", "max_tokens", whole_number),
    _flag("--seed -s", "N", "request_seed", whole_number, help="the seed of each request that has none"),
    _flag("--samplers --sampler-seq --sampling-seq", "A;B", "samplers", help="which samplers run, in what order"),
    _flag("--temp --temperature", "X", "temperature", number),
    _flag("--top-k", "N", "top_k", whole_number),
    _flag("--top-p", "X", "top_p", number),
    _flag("--min-p", "X", "min_p", number),
    _flag("--top-nsigma --top-n-sigma", "X", "top_n_sigma", number, help="sets nsigma"),
    _flag("--typical --typical-p", "X", "typical_p", number),
    _flag("--xtc-probability", "X", "xtc_probability", number),
    _flag("--xtc-threshold", "X", "xtc_threshold", number),
    _flag("--repeat-penalty", "X", "repetition_penalty", number),
    _flag("--repeat-last-n", "N", "repeat_last_n", whole_number, help="how many tokens that looks back"),
    _flag("--presence-penalty", "X", "presence_penalty", number),
    _flag("--frequency-penalty", "X", "frequency_penalty", number),
    _flag("--dry-multiplier", "X", "dry_multiplier", number),
    _flag("--dry-base", "X", "dry_base", number),
    _flag("--dry-allowed-length", "N", "dry_allowed_length", whole_number),
    _flag("--dry-penalty-last-n", "N", "dry_range", whole_number),
    _flag("--dry-sequence-breaker", "TEXT", "dry_sequence_breakers", _unescaped, repeats=True),
    _flag("--dynatemp-range", "X", "dynatemp_range", number, help="how far the temperature may move each way"),
    _flag("--dynatemp-exp", "X", "dynatemp_exponent", number),
    _flag("--mirostat", "0|2", "mirostat", whole_number, help="sets mirostat_mode"),
    _flag("--mirostat-lr", "X", "mirostat_eta", number),
    _flag("--mirostat-ent", "X", "mirostat_tau", number),
    _flag("--logit-bias -l", "ID+BIAS", "logit_bias", _bias, repeats=True, join=dict),
    _flag("--ignore-eos", None, "ignore_eos"),
    _flag("--reverse-prompt -r", "TEXT", "stop", _unescaped, repeats=True),
    _flag("--special -sp", None, "special", help="keep special tokens in the text"),
]


def _adjust(line: Line) -> None:
    given = line.given
    drop_if(line, max_model_len=[0], max_num_seqs=[-1], threads=[-1, 0], max_tokens=[-1, -2], request_seed=[-1])
    given.setdefault("max_tokens", None)  # No limit, where OpenAI's completions have one of 16.
    _name_the_model(line)
    _adjust_sampling(line)
    choose_llama_devices(line)
    choose_drafts(line)
    choose_cache_type(line)
    if asks_for_several(given) or names_nodes(given):  # Without workers they do nothing, as in llama.cpp with one GPU.
        for source in filter(None, map(line.source, ("--split-mode", "--tensor-split"))):
            line.refuse(source, _FOR_GPUS)
    is_shared_out = not given.pop("kv_unified", False) and line.source("max_model_len") != "--max-model-len"
    if is_shared_out and "max_model_len" in given:
        given["max_model_len"] //= max(given.get("max_num_seqs", 1), 1)
    if limit := given.pop("slot_context", 0):
        given["max_model_len"] = min(limit, given.get("max_model_len", limit))
    if given.get("host", "").endswith(".sock"):
        given["uds"] = given.pop("host")
    if given.pop("offline", False):
        given["HF_HUB_OFFLINE"] = "1"
    if "keys_in_file" in given:
        given["api_key"] = [*given.get("api_key", []), *given.pop("keys_in_file")]
    if "thinking" in given:
        add_entry(line, "default_chat_template_kwargs", "enable_thinking", given.pop("thinking"))
    if (effort := given.pop("reasoning_effort", "default")) != "default":
        add_entry(line, "default_chat_template_kwargs", "reasoning_effort", effort)


def _name_the_model(line: Line) -> None:
    given = line.given
    repository, file = given.pop("hf_repo", None), given.pop("hf_file", None)
    if repository:
        given["model"] = f"{repository.partition(':')[0]}:{file}" if file else repository
    elif file:
        line.faults.append("--hf-file names a file of a repository. Name that with --hf-repo.")
    if "model" in given:
        given.setdefault("served_model_name", [repository or PurePath(given["model"]).name or given["model"]])


def _adjust_sampling(line: Line) -> None:
    given = line.given
    theirs = {name: given.pop(name) for name in llama_cpp.NAMES if name in given}
    try:
        given |= llama_cpp.translated(theirs, given)
    except RequestError as error:
        line.reject(str(error))
    if given.get("dry_range") == 0:
        given["dry_multiplier"] = 0.0
    drop_if(line, dry_range=[-1])
    if given["dry_sequence_breakers"] == ["none"]:
        given["dry_sequence_breakers"] = []
    if given.pop("special", False):
        given["skip_special_tokens"] = False
    if "request_seed" in given:
        add_entry(line, "request_defaults", "seed", given.pop("request_seed"))


_PREFIX = "LLAMA_ARG_"
_VARIABLES = {
    variable_for(name, _PREFIX): name for flag in [*OTHERS, *_FLAGS] for name in flag.spellings if name[1] == "-"
}

SERVER = Program(
    imitation(
        "llama-server",
        _FLAGS,
        OTHERS,
        "-m ./model.gguf -c 4096",
        variables=_VARIABLES | IRREGULAR_VARIABLES,
        variable_prefix=_PREFIX,
    ),
    {
        "port": 8080,
        "any_model_name": True,
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "samplers": "edskypmxt",
        "repeat_last_n": 64,
        "dry_sequence_breakers": ["\n", ":", '"', "*"],
    },
    _adjust,
)
