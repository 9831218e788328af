"""The flags of llama.cpp's llama-server that set nothing here, and its environment variables."""

from loadstone.cli.command import no_effect, refused
from loadstone.cli.programs.common import (
    ALWAYS_ON,
    INTERNAL,
    JOIN_MACHINES,
    LEAVE_IT_OUT,
    ONLY_TEXT,
    OWN_CACHE_SIZE,
    OWN_GUESSES,
    OWN_LOG,
    OWN_OFFLOAD,
)

OTHERS = [
    *no_effect(
        "one GPU is used, unless --pipeline-parallel-size or --tensor-parallel-size asks for more",
        "--split-mode/-sm= --tensor-split/-ts=",
    ),
    *no_effect(
        OWN_OFFLOAD,
        """--override-tensor/-ot= --cpu-moe/-cmoe --n-cpu-moe/-ncmoe= --n-cpu-ffn/-ncffn= --moe-cache-mib=
        --moe-cache-cpu-share= --fit/-fit=?""",
    ),
    *no_effect(OWN_CACHE_SIZE, "--fit-target/-fitt= --fit-ctx/-fitc="),
    *no_effect("a layer's cache and work stay beside its weights", "--kv-offload/-kvo/-nkvo --op-offload"),
    *no_effect(
        INTERNAL,
        """--threads-batch/-tb= --threads-http= --cpu-mask/-C= --cpu-range/-Cr= --cpu-strict= --prio= --poll=
        --cpu-mask-batch/-Cb= --cpu-range-batch/-Crb= --cpu-strict-batch= --prio-batch= --poll-batch= --batch-size/-b=
        --swa-full --flash-attn/-fa=? --perf --repack/-nr --defrag-thold/-dt=
        --numa= --warmup --ctx-checkpoints/--swa-checkpoints/-ctxcp= --checkpoint-every-n-tokens/-cpent=
        --cache-ram/-cram= --cache-idle-slots --cache-reuse= --slot-prompt-similarity/-sps= --sleep-idle-seconds=
        --timeout/-to= --reuse-port --check-tensors --tags= --checkpoint-min-step/-cms= --sse-ping-interval=
        --backend-sampling/-bs --no-host""",
    ),
    *no_effect(
        "weights are copied into memory, and those beyond --memory-gb are read from their file",
        "--mlock --mmap --direct-io/-dio/-ndio --load-mode/-lm= --lazy-mode/-lzm=",
    ),
    *no_effect(
        "a draft model shares its target's threads, steps and type of cache",
        """--spec-draft-threads/--threads-draft/-td= --spec-draft-threads-batch/--threads-batch-draft/-tbd=
        --spec-draft-type-k/--cache-type-k-draft/-ctkd= --spec-draft-type-v/--cache-type-v-draft/-ctvd=
        --spec-draft-cpu-mask/--cpu-mask-draft/-Cd= --spec-draft-cpu-mask-batch/--cpu-mask-batch-draft/-Cbd=
        --spec-draft-cpu-range/--cpu-range-draft/-Crd= --spec-draft-cpu-strict/--cpu-strict-draft=
        --spec-draft-cpu-strict-batch/--cpu-strict-batch-draft= --spec-draft-prio/--prio-draft=
        --spec-draft-prio-batch/--prio-batch-draft= --spec-draft-poll/--poll-draft=
        --spec-draft-poll-batch/--poll-batch-draft= --spec-draft-n-ubatch=""",
    ),
    *no_effect(
        OWN_GUESSES,
        """--spec-default --spec-draft-n-min/--draft-min/--draft-n-min= --spec-draft-sampling=
        --spec-draft-p-min/--draft-p-min= --spec-draft-p-split/--draft-p-split= --ctx-size-draft/-cd=
        --spec-draft-ngl/--gpu-layers-draft/--n-gpu-layers-draft/-ngld= --spec-draft-device/--device-draft/-devd=
        --spec-draft-backend-sampling --spec-ngram-mod-n-min= --spec-ngram-mod-n-max=
        --spec-ngram-mod-n-match= --lookup-cache-static/-lcs= --lookup-cache-dynamic/-lcd=
        --spec-draft-cpu-moe/--cpu-moe-draft/-cmoed --spec-draft-n-cpu-moe/--spec-draft-ncmoe/--n-cpu-moe-draft/-ncmoed=
        --spec-draft-override-tensor/--override-tensor-draft/-otd=
        --spec-ngram-size-n/--spec-ngram-simple-size-n/--spec-ngram-map-k-size-n/--spec-ngram-map-k4v-size-n=
        --spec-ngram-size-m/--spec-ngram-simple-size-m/--spec-ngram-map-k-size-m/--spec-ngram-map-k4v-size-m=
        --spec-ngram-min-hits/--spec-ngram-simple-min-hits/--spec-ngram-map-k-min-hits/--spec-ngram-map-k4v-min-hits=""",
    ),
    *no_effect(
        OWN_LOG,
        """--log-disable --log-file= --log-colors=? --log-prefix --log-timestamps --verbose/--log-verbose/-v
        --verbosity/--log-verbosity/-lv= --log-jsonl --log-prompts-dir=""",
    ),
    *no_effect(
        ONLY_TEXT,
        """--mmproj-auto/--no-mmproj --mmproj/-mm= --mmproj-url/-mmu= --mmproj-offload
        --image-min-tokens= --image-max-tokens= --media-path= --mmproj-device/-mmdev= --mtmd-batch-max-tokens=
        --video-fps= --video-timestamp-interval= --video-ffmpeg-dir= --media-allow-private-urls""",
    ),
    *no_effect(ALWAYS_ON, "--cont-batching/-cb/-nocb --jinja --metrics --ui/--webui -e"),
    *no_effect("the chat template decides which earlier reasoning stays", "--reasoning-preserve"),
    *no_effect("an answer ends when the context is full", "--context-shift --keep="),
    *no_effect("a request continues a message with continue_final_message", "--prefill-assistant"),
    *no_effect(
        "llama-server's own routes and page are not served",
        """--slots --props --slot-save-path= --spm-infill --path= --ui-config/--webui-config=
        --ui-config-file/--webui-config-file=""",
    ),
    *refused(
        "only text generation is served",
        "Keep llama-server for this model.",
        "--embeddings/--embedding --reranking/--rerank --pooling= --embd-normalize= --model-vocoder/-mv=",
    ),
    *refused(
        "a GGUF's rotary settings are changed by their keys",
        "Use --override-kv, as in qwen2.rope.scaling.type=str:yarn,qwen2.rope.scaling.factor=float:4.",
        """--rope-scaling= --rope-scale= --rope-freq-base=0 --rope-freq-scale= --yarn-orig-ctx=0 --yarn-ext-factor=-1
        --yarn-attn-factor=-1 --yarn-beta-slow=-1 --yarn-beta-fast=-1""",
    ),
    *refused(
        "GGUF adapters and control vectors are not read",
        "Merge it into the model, or serve the PEFT folder with --lora-modules NAME=PATH.",
        """--lora= --lora-scaled=+ --lora-init-without-apply --control-vector= --control-vector-scaled=+
        --control-vector-layer-range=+""",
    ),
    *refused(
        "a server has one model, from a path or the Hugging Face hub",
        "Name it with -m or -hf.",
        """--model-url/-mu= --docker-repo/-dr= --models-dir= --models-preset= --models-max= --models-autoload
        --models-memory-margin=""",
    ),
    *refused(
        "constraints belong to a request",
        "Send grammar, json_schema or response_format with each.",
        "--grammar= --grammar-file= --json-schema/-j= --json-schema-file/-jf=",
    ),
    *refused(
        "that is not implemented",
        LEAVE_IT_OUT,
        """--adaptive-target=-1 --adaptive-decay= --reasoning-budget-message= --skip-chat-parsing --no-escape
        --tools= --ui-mcp-proxy/--webui-mcp-proxy --tools-runtime= --mcp-servers-config= --mcp-servers-json=
        --agent/-ag --connect --connect-code=""",
    ),
    *refused("a guess is kept only if it is right", LEAVE_IT_OUT, "--spec-synth-len= --spec-synth-rates="),
    *refused("a model's shards lie in one folder", "Put them, or links to them, together.", "--shard/--ple="),
    *refused("llama.cpp's rpc-server cannot be a worker", JOIN_MACHINES, "--rpc="),
    *refused("routes have no prefix", "Let a proxy remove it, and give it to --root-path.", "--api-prefix="),
]

# The others are LLAMA_ARG_ and the flag's name.
IRREGULAR_VARIABLES = {
    "LLAMA_API_KEY": "--api-key",
    "LLAMA_ARG_BATCH": "--batch-size",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K": "--spec-draft-type-k",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V": "--spec-draft-type-v",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_THINK": "--reasoning-format",
    "LLAMA_ARG_THINK_BUDGET": "--reasoning-budget",
    "LLAMA_ARG_THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "LLAMA_ARG_UBATCH": "--ubatch-size",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",
    "LLAMA_LOG_FILE": "--log-file",
    "LLAMA_OFFLINE": "--offline",
}
