"""Flags that vLLM has dropped, and those of its fork Aphrodite, which kept many of them."""

from loadstone.cli.command import no_effect, refused
from loadstone.cli.programs.common import (
    ALWAYS_ON,
    INTERNAL,
    LEAVE_IT_OUT,
    ONLY_TEXT,
    OWN_GUESSES,
    OWN_LOG,
)
from loadstone.cli.speculation_flags import OLDER_DRAFT_FLAGS
from loadstone.engine.settings import WITHOUT_EFFECT

OLDER = [
    *OLDER_DRAFT_FLAGS,
    *no_effect(
        OWN_GUESSES,
        """--num-lookahead-slots= --speculative-disable-mqa-scorer
        --speculative-draft-tensor-parallel-size/-spec-draft-tp= --spec-decoding-acceptance-method=
        --typical-acceptance-sampler-posterior-threshold= --typical-acceptance-sampler-posterior-alpha=
        --disable-logprobs-during-spec-decoding=?""",
    ),
    *no_effect(
        INTERNAL,
        """--use-v2-block-manager --preemption-mode=
        --max-context-len-to-capture= --max-seq-len-to-capture= --tokenizer-pool-size= --tokenizer-pool-type=
        --tokenizer-pool-extra-config= --scheduler-delay-factor/-sdf= --guided-decoding-backend= --single-user-mode
        --num-scheduler-steps= --multi-step-stream-outputs=? --disable-async-output-proc --override-neuron-config=
        --uvloop --disable-frontend-multiprocessing --disable-cascade-attn --override-attention-dtype=
        --calculate-kv-scales --quantization-param-path= --mamba-cache-mode= --max-num-partial-prefills=
        --max-long-partial-prefills= --lora-extra-vocab-size= --enable-lora-bias --enable-prompt-adapter
        --max-prompt-adapters= --max-prompt-adapter-token=""",
    ),
    *no_effect(WITHOUT_EFFECT["enable_chunked_prefill"], "--no-enable-chunked-prefill --enable-chunked-prefill=?"),
    *no_effect(OWN_LOG, "--log-config-file="),
    *no_effect(ONLY_TEXT, "--disable-mm-preprocessor-cache"),
    *no_effect(ALWAYS_ON, "--enable-reasoning --launch-kobold-api"),
    *no_effect("--quantization names the type, such as q6_k", "--quant-llm-fp-bits= --quant-llm-exp-bits="),
    *no_effect("no route loads or unloads a model", "--admin-key="),
    *refused("no route loads or unloads a model", "Start a server for each model.", "--allow-inline-model-loading"),
    *refused(
        "--quantization names the type",
        "Use -q q4_k or -q q8_0.",
        "--load-in-4bit --load-in-8bit --load-in-smooth",
    ),
    *refused("only text generation is served", "Keep the other engine for this model.", "--task=auto|generate"),
    *refused(
        "the only adapters are plain LoRA ones, given with --lora-modules",
        LEAVE_IT_OUT,
        "--prompt-adapters=+ --qlora-adapter-name-or-path= --long-lora-scaling-factors=",
    ),
]
