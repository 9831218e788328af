"""The flags of `vllm serve` that set nothing here: all of those in vLLM 0.35.0, and those of older releases."""

from loadstone.cli.command import no_effect, refused
from loadstone.cli.programs import vllm_cluster
from loadstone.cli.programs.common import (
    ALWAYS_ON,
    INTERNAL,
    LEAVE_IT_OUT,
    NO_PLUGINS,
    NO_TRACES,
    ONLY_TEXT,
    OWN_CACHE_SIZE,
    OWN_GRAPHS,
    OWN_LOG,
    OWN_OFFLOAD,
)

PINNED = [
    *vllm_cluster.OTHERS,
    *no_effect(
        OWN_OFFLOAD,
        """--offload-backend= --cpu-offload-params=+ --offload-group-size= --offload-num-in-group=
        --offload-prefetch-step= --offload-params=+""",
    ),
    *no_effect(OWN_CACHE_SIZE, "--num-gpu-blocks-override= --enable-extensible-kv-cache"),
    *no_effect(OWN_GRAPHS, "--cudagraph-capture-sizes=+ --max-cudagraph-capture-size="),
    *no_effect("a layer's cache stays beside its weights", "--kv-offloading-size= --kv-offloading-backend="),
    *no_effect("numactl or taskset chooses the processors", "--numa-bind --numa-bind-nodes=+ --numa-bind-cpus=+"),
    *no_effect(
        "no route puts a server to sleep",
        """--enable-sleep-mode --sleep-mode-backend= --sleep-mode-offload-cudagraph
        --sleep-preserve-parameter-names=+ --enable-cumem-allocator --enable-nccl-comm-suspend""",
    ),
    *no_effect(
        INTERNAL,
        """--model-impl= --renderer-num-workers= --use-fp64-gumbel --allow-deprecated-quantization
        --safetensors-load-strategy= --safetensors-prefetch-num-threads= --safetensors-prefetch-block-size=
        --model-loader-extra-config= --use-tqdm-on-load --shuffle-safetensors-files --attention-backend=
        --mamba-backend= --mamba-ssu-algorithm= --mamba-prefill-backend= --enable-mamba-cache-stochastic-rounding
        --mamba-cache-philox-rounds= --mamba-cache-dtype= --mamba-ssm-cache-dtype= --mamba-block-size=
        --enable-mamba-shared-prefix-checkpoint --replayssm-buffer-len= --use-replayssm --block-size=
        --prefix-caching-hash-algo= --prefix-cache-retention-interval= --prefix-match-unit= --kv-sharing-fast-prefill
        --swa-bounded-replay --disable-hybrid-kv-cache-manager --max-expert-lora-rank=
        --lora-split-k-reduction= --lora-dtype= --max-cpu-loras= --specialize-active-lora --max-lora-cls-labels=
        --enable-mixed-moe-lora-format --enable-moe-shared-loras --max-num-scheduled-tokens= --max-num-active-seqs=
        --long-prefill-token-threshold= --long-prefill-token-threshold-adaptive --scheduler-reserve-full-isl
        --watermark= --prefill-schedule-interval= --cache-aware-admission-window= --cache-aware-admission-threshold=
        --async-scheduling --async-scheduling-depth= --stream-interval= --ir-op-priority= --enable-flashinfer-autotune
        --monokernel --moe-backend= --linear-backend= --sparse-indexer-topk-backend= --gdn-prefill-backend=
        --kda-prefill-backend= --kda-decode-backend= --compilation-config/-cc= --attention-config/-ac= --kernel-config=
        --engram-config= --additional-config= --profiler-config= --watchdog-config= --optimization-level/-O=
        -O0/-O1/-O2/-O3 --performance-mode= --jit-monitor-mode= --jit-monitor-verbose --fail-on-environ-validation
        --enable-flash-late-interaction --ec-manager-config= --encoder-cache-size= --pt-load-map-location=""",
    ),
    *no_effect(
        ONLY_TEXT,
        """--allowed-local-media-path= --allowed-media-domains=+ --language-model-only --limit-mm-per-prompt=
        --enable-mm-embeds --media-io-kwargs= --mm-processor-kwargs= --mm-processor-cache-gb= --mm-hasher-algorithm=
        --mm-processor-cache-type= --mm-shm-cache-max-object-size-mb= --mm-shm-cache-buffer-name= --mm-tensor-ipc=
        --mm-encoder-tp-mode= --mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path=
        --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin= --interleave-mm-strings
        --skip-mm-profiling --video-pruning-rate= --video-pruning-method= --mm-processor-device=
        --mm-ipc-gpu-memory-gb= --mm-device-do-normalize --enable-tower-connector-lora --default-mm-loras=
        --disable-chunked-mm-input --trust-request-mm-kwargs --mm-tensor-refs-config= --pooler-config=""",
    ),
    *no_effect(
        OWN_LOG,
        """--logging-config= --log-level= --uvicorn-log-level= --disable-access-log-for-endpoints= --log-error-stack
        --enable-log-outputs --enable-log-deltas --enable-logging-iteration-details""",
    ),
    *no_effect(NO_TRACES, "--otlp-traces-endpoint= --collect-detailed-traces=+ --enable-layerwise-nvtx-tracing"),
    *no_effect(
        "the set of metrics is fixed",
        """--show-hidden-metrics-for-version= --kv-cache-metrics --kv-cache-metrics-sample= --cudagraph-metrics
        --custom-histogram-buckets= --enable-mfu-metrics --enable-per-request-metrics
        --per-request-spec-decode-metrics=""",
    ),
    *no_effect(
        ALWAYS_ON,
        """--enable-auto-tool-choice --enable-prompt-tokens-details --enable-tokenizer-info-endpoint
        --enable-lora-embedding-modules --sse-keep-alive-interval= --enable-request-id-headers
        --enable-server-load-tracking""",
    ),
    *no_effect(
        "the routes and their limits are fixed",
        """--disable-fastapi-docs --enable-offline-docs --fingerprint-mode=
        --fingerprint-value= --h11-max-incomplete-event-size= --h11-max-header-count= --max-tokenize-tokens=
        --max-num-queued-tokens= --cohere-is-reasoning-model --cohere-format=""",
    ),
    *no_effect("the cache has one type in all layers", "--kv-cache-dtype-skip-layers=+"),
    *no_effect("requests are served in the order in which they come", "--scheduling-policy="),
    *no_effect("a model keeps its own window, over its whole context", "--disable-sliding-window"),
    *no_effect("only the files that the model needs are fetched", "--ignore-patterns=+ --code-revision="),
    *refused(
        "only text generation is served",
        "Keep vLLM for this model.",
        """--runner=auto|generate --convert=auto|none --mm-encoder-only --diffusion-config/-dc=
        --enable-prompt-embeds""",
    ),
    *refused(
        NO_PLUGINS,
        LEAVE_IT_OUT,
        """--logits-processors=+ --io-processor-plugin= --model-class-overrides={} --reasoning-parser-plugin=
        --tool-parser-plugin= --tool-server= --worker-cls=auto --worker-extension-cls= --scheduler-cls=""",
    ),
    *refused(NO_PLUGINS, "Put a proxy in front that does its work, and leave it out.", "--middleware="),
    *refused(
        "vLLM's own services beside OpenAI's are not served",
        "Leave it out, and use /v1/completions.",
        """--grpc --tokens-only --enable-scale-out --skip-tokenizer-init --checkpoint-prepare-on-startup
        --weight-transfer-config=""",
    ),
    *refused(
        "replies cannot hold that",
        LEAVE_IT_OUT,
        """--enable-return-routed-experts --return-sampling-mask --aux-output-config={} --enable-trace-replay
        --watermark-config= --logprobs-mode=raw_logprobs""",
    ),
    *refused(
        "a stream gives its usage only if asked",
        "Leave it out, and send stream_options.include_usage.",
        "--enable-force-include-usage",
    ),
    *refused(
        "chats are always rendered in one way",
        "Leave it out. --chat-template and --default-chat-template-kwargs change the prompt.",
        """--chat-template-content-format=auto|string --exclude-tools-when-tool-choice-none --reasoning-effort-map={}
        --reasoning-config= --anthropic-disabled-thinking-effort=auto""",
    ),
    *refused("each tool says whether it is strict", "Leave it out, and send strict tools.", "--tool-strict-level=auto"),
    *refused(
        "no token is banned for every request",
        """Give a default instead: --request-defaults '{"custom_token_bans": [ID]}'.""",
        "--masked-token-ids=+",
    ),
    *refused(
        "the model's own files say how it is read",
        "Leave it out. --hf-overrides changes the config, and --tokenizer names another tokenizer.",
        """--hf-config-path= --config-format=auto|hf --tokenizer-mode=auto|hf --quantization-config=
        --load-format=auto|hf|safetensors|pt|gguf|fastsafetensors|runai_streamer""",
    ),
    *refused("an adapter is applied whole", LEAVE_IT_OUT, "--lora-target-modules=+"),
    *refused(
        "TLS has Python's ciphers, and reads its certificate once",
        "Leave it out, or end TLS at a proxy.",
        "--ssl-ciphers= --enable-ssl-refresh",
    ),
]
