"""text-generation-launcher, which is the name of both TGI's program and TGIS's. Each flag is also a variable."""

import contextlib
import ipaddress

from loadstone.backends.cards import UnusableError, find_cards
from loadstone.cli.command import Flag, no_effect, refused
from loadstone.cli.engine_flags import MODEL
from loadstone.cli.launch import Program
from loadstone.cli.line import Line
from loadstone.cli.programs.common import (
    EVERY_ADDRESS,
    INTERNAL,
    NO_TRACES,
    OWN_CACHE_SIZE,
    OWN_GRAPHS,
    OWN_GUESSES,
    OWN_LINKS,
    OWN_LOG,
    add_entry,
    drop_if,
    imitation,
    variable_for,
)
from loadstone.cli.server_flags import SERVER_SECTIONS
from loadstone.cli.values import by_name, chained, comma_list, number, whole_number, yes_or_no
from loadstone.engine.settings import WITHOUT_EFFECT


def _adapters(text: str) -> list[tuple[str, str]]:
    """Each is a hub id, or NAME=PATH."""
    return [(each.partition("=")[0], each.split("=", 1)[-1]) for each in comma_list(text)]


_FLAGS = [
    Flag("--model-name", "MODEL", f"{MODEL.help}, with TGIS's defaults", to="model"),
    Flag("--model-id", "MODEL", "the same, with TGI's", to="model"),
    Flag("--revision", "NAME", "the branch, tag or commit on the hub"),
    Flag("--huggingface-hub-cache", "FOLDER", "where downloads are kept", to="download_dir"),
    Flag("--quantize", "METHOD", "quantise float weights as they load, to the nearest width", to="quantization"),
    Flag("--dtype", "TYPE", "float16, bfloat16 or float32 on a GPU; int8 quantises", aliases=["--dtype-str"]),
    Flag(
        "--cuda-memory-fraction",
        "X",
        "the share of each GPU's memory to use; 1 leaves that to --gpu-memory-utilization's default",
        number,
        "-c",
        aliases=["--cuda-process-memory-fraction"],
        to="gpu_memory_utilization",
    ),
    Flag("--cuda-graphs", "N,...", "0 turns CUDA graphs off", comma_list),
    Flag("--kv-cache-dtype", "TYPE", "an fp8 type gives the cache 8 bits"),
    Flag("--speculate", "N", "the longest guess of prompt lookup; 0 is off", whole_number, to="num_speculative_tokens"),
    Flag("--num-shard", "N", "workers that share each layer's matrices", whole_number, to="tensor_parallel_size"),
    Flag("--num-gpus", "N", "the same, as TGIS's NUM_GPUS", whole_number),
    Flag("--sharded", "true|false", "without those, true makes a shard of each GPU", yes_or_no),
    Flag("--rope-scaling", "linear|dynamic", "stretch the context in this way"),
    Flag("--rope-factor", "X", "and by this much", number),
    Flag("--lora-adapters", "ID,NAME=PATH", "adapters", _adapters, repeats=True, join=by_name, to="lora_modules"),
    Flag("--max-sequence-length", "N", "the context in tokens", whole_number, to="max_model_len"),
    Flag("--max-total-tokens", "N", "the same", whole_number, to="max_model_len"),
    Flag("--max-batch-size", "N", "most answers at once", whole_number, to="max_num_seqs"),
    Flag("--max-batch-prefill-tokens", "N", "most tokens in one step", whole_number, to="max_num_batched_tokens"),
    Flag("--max-concurrent-requests", "N", "most answers running or waiting", whole_number),
    Flag("--hostname", "ADDRESS", f"where to listen (default: {EVERY_ADDRESS})", to="host"),
    Flag("--port", "N", "for HTTP (default: 3000)", whole_number, "-p"),
    Flag("--grpc-port", "N", "for gRPC (default: 8033 with --model-name, else none)", whole_number),
    Flag("--api-key", "KEY", "ask for this key", repeats=True),
    Flag("--cors-allow-origin", "ORIGIN", "sites", comma_list, repeats=True, join=chained, to="allowed_origins"),
    Flag("--tls-cert-path", "FILE", "serve TLS with this certificate", to="ssl_certfile"),
    Flag("--tls-key-path", "FILE", "and this private key", to="ssl_keyfile"),
    Flag("--tls-client-ca-cert-path", "FILE", "require clients' certificates from this authority", to="ssl_ca_certs"),
    Flag("--graceful-termination-timeout", "SECONDS", "the wait after SIGTERM", number, to="shutdown_timeout"),
    *(flag for flag in SERVER_SECTIONS["TGI's routes and TGIS's service"] if flag.key != "default_include_stop_seqs"),
    Flag("--default-include-stop-seqs", "true|false", "keep the stop string in TGIS's text", yes_or_no),
]
_OTHERS = [
    *no_effect(OWN_LINKS, "--shard-uds-path= --master-addr= --master-port="),
    *no_effect(OWN_CACHE_SIZE, "--kv-cache-manager-num-gpu-blocks="),
    *no_effect(
        "kernels are chosen for the device, and LOADSTONE_GPU_KERNELS=torch turns Triton's off",
        "--disable-custom-kernels --flash-attention= --paged-attention=",
    ),
    *no_effect(
        INTERNAL,
        """--deployment-framework= --batch-safety-margin= --max-prefill-padding= --max-waiting-tokens=
        --waiting-served-ratio= --max-batch-total-tokens= --max-batch-weight= --max-prefill-weight=
        --validation-workers= --enable-prefill-logprobs --disable-grammar-support""",
    ),
    *no_effect(
        "a speculator's heads are not used, and prompt lookup guesses in their place",
        "--speculator-name= --speculator-n-candidates=",
    ),
    *no_effect(OWN_GUESSES, "--speculator-max-batch-size="),
    *no_effect(WITHOUT_EFFECT["trust_remote_code"], "--trust-remote-code"),
    *no_effect(OWN_LOG, "--json-output --env/-e"),
    *no_effect(NO_TRACES, "--otlp-endpoint= --otlp-service-name= --usage-stats="),
    *no_effect("the limits of a request's size are fixed", "--payload-limit= --max-client-batch-size="),
    *no_effect("metrics are at /metrics, on the HTTP port", "--prometheus-port="),
    *no_effect("a request for a watermark is refused", "--watermark-gamma= --watermark-delta="),
    *refused("no tunnel is opened", "Run ngrok beside the server.", "--ngrok --ngrok-authtoken= --ngrok-edge="),
    *refused("a model is one folder", "Give the weights' folder as the model.", "--weights-cache-override="),
    *refused("a tokenizer is one folder", "Use --tokenizer or --chat-template.", "--tokenizer-config-path="),
    *refused(
        "tuned prompts are not supported",
        "Unset it. LoRA adapters are served with --lora-adapters.",
        "--prefix-store-path=",
    ),
]
# ENV is the shell's. Of the cache's three names, the newest counts.
_VARIABLES = {
    "TRANSFORMERS_CACHE": "--huggingface-hub-cache",
    **{
        variable_for(name): name
        for flag in [*_FLAGS, *_OTHERS]
        for name in (*flag.aliases, flag.name)
        if name.startswith("--") and name != "--env"
    },
    "HF_HUB_CACHE": "--huggingface-hub-cache",
}
_TGIS = {"grpc_port": 8033, "max_concurrent_requests": 512, "max_new_tokens": 1024}
_TGI = {"max_concurrent_requests": 128, "max_best_of": 2, "max_stop_sequences": 4, "max_top_n_tokens": 5}


def _adjust(line: Line) -> None:
    given = line.given
    is_tgis = line.source("model") in ("--model-name", "MODEL_NAME")
    for key, value in (_TGIS if is_tgis else _TGI).items():
        given.setdefault(key, value)
    _adjust_gpus(line)
    _count_shards(line)
    if "g" in given:
        given["grpc_port" if is_tgis else "shutdown_timeout"] = given.pop("g")
    if line.source("host") == "HOSTNAME":
        try:
            ipaddress.ip_address(given["host"])
        except ValueError:  # In a container, it is the container's name.
            given["host"] = EVERY_ADDRESS
    if "ssl_ca_certs" in given:
        given.setdefault("ssl_cert_reqs", 2)
    if given.keys() & {"rope_scaling", "rope_factor"}:
        scaling = {"rope_type": given.pop("rope_scaling", "linear"), "factor": given.pop("rope_factor", 1.0)}
        add_entry(line, "hf_overrides", "rope_scaling", scaling)


def _adjust_gpus(line: Line) -> None:
    given = line.given
    if line.source("gpu_memory_utilization") != "--gpu-memory-utilization":
        drop_if(line, gpu_memory_utilization=[1])  # Their default, within which both leave room to spare.
    if given.get("dtype") == "int8":
        del given["dtype"]
        given.setdefault("quantization", "bitsandbytes")
    elif given.get("dtype") == "b-float16":  # As the oldest releases of TGI spell it.
        given["dtype"] = "bfloat16"
    if "cuda_graphs" in given:
        if set(given.pop("cuda_graphs")) <= {"0"}:
            given["enforce_eager"] = True
        else:
            line.without_effect(line.source("cuda_graphs"), OWN_GRAPHS)


def _count_shards(line: Line) -> None:
    given, key = line.given, "tensor_parallel_size"
    if "num_gpus" in given:
        line.origins.setdefault(key, line.origins["num_gpus"])
        if given.setdefault(key, gpus := given.pop("num_gpus")) != gpus:
            line.faults.append(
                f"{line.source('num_gpus')} is {gpus}, but {line.source(key)} is {given[key]}. Keep one."
            )
    sharded = given.pop("sharded", None)
    if sharded and key not in given:
        with contextlib.suppress(UnusableError):
            given[key] = len(find_cards()) or 1
    if sharded and given.get(key, 1) == 1:
        line.faults.append(f"{line.source('sharded')} is true, which needs several GPUs, or a --num-shard above 1.")
    elif sharded is False and given.get(key, 1) != 1:
        line.without_effect(line.source("sharded"), "the number of shards comes first, as in TGI")


LAUNCHER = Program(
    imitation(
        "text-generation-launcher",
        _FLAGS,
        [*_OTHERS, Flag("-g", "N", "TGIS's --grpc-port, or TGI's timeout", whole_number, to="g")],
        "--model-id google/flan-t5-small --hostname 127.0.0.1",
        variables=_VARIABLES,
    ),
    {
        "host": EVERY_ADDRESS,
        "port": 3000,
        "grpc_is_optional": True,
        "any_model_name": True,
        "generation_config": "vllm",
    },
    _adjust,
    spare_cache=True,
)
