"""Fields of OpenAI, vLLM, Aphrodite and llama.cpp that have no effect here.

Those that would change the result are refused when they are switched on. The others are dropped without a word.
"""

from typing import Any

from loadstone.errors import RequestError
from loadstone.server.wire import Json

# For each feature that is missing: its fields, and the values besides null with which they ask for nothing.
_MISSING: dict[str, dict[str, tuple[Any, ...]]] = {
    "the server runs no tools of its own": {"web_search_options": ()},
    "beam search is not supported": {"use_beam_search": (False,)},
    "filling in the middle is not supported": {"suffix": ("",)},
    "only text is supported": {"modalities": (["text"],), "audio": (), "prompt_embeds": (), "mm_payload": ()},
    "this server calls it logprobs": {"n_probs": (0,)},
    "this server calls it n": {"n_cmpl": (1,)},
    "an adapter is chosen by its name in model": {"lora": ([],)},
    "/tokenize shows what a chat becomes": {"return_prompt_text": (False,)},
    "that sampler is not supported": {
        "adaptive_target": (),
        "enable_deepconf": (False,),
        "logits_processors": ([],),
        "min_keep": (0, 1),
        "token_ban_ranges": ([],),
        "watermarking": (False,),
    },
    "that option is not supported": {
        "aphrodite_xargs": ({},),
        "ec_transfer_params": ({},),
        "kv_transfer_params": ({},),
        "logprob_token_ids": ([],),
        "n_indent": (0,),
        "post_sampling_probs": (False,),
        "reasoning_budget_tokens": (),
        "repetition_detection": (),
        "return_weight_versions": (False,),
        "t_max_predict_ms": (0,),
        "thinking_budget_tokens": (),
        "thinking_token_budget": (),
        "verbosity": ("medium",),
        "vllm_xargs": ({},),
    },
}
_FIELDS = {name: (reason, off) for reason, fields in _MISSING.items() for name, off in fields.items()}
_OFF_BELOW_ZERO = {
    "adaptive_target",
    "reasoning_budget_tokens",
    "t_max_predict_ms",
    "thinking_budget_tokens",
    "thinking_token_budget",
}
_OTHER_NAMES = {"n_probs": ("logprobs", "top_logprobs"), "n_cmpl": ("n",)}
"""Front ends send one value under every engine's name."""

# Labels, hints about speed, and settings of the features above.
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store", "session_id"),
    *("service_tier", "priority", "prediction", "prompt_cache_key", "prompt_cache_retention", "stream_interval"),
    *("cache_prompt", "id_slot", "n_keep", "timings_per_token", "return_progress"),
    *("early_stopping", "adaptive_decay", "media_io_kwargs", "mm_processor_kwargs", "return_mm_kwargs"),
    *("return_token_offsets", "routed_experts_prompt_start", "length_penalty"),
    *("deepconf_threshold", "deepconf_window_size", "backend_sampling", "n_cache_reuse", "sse_ping_interval"),
}


def without_unsupported(body: Json) -> Json:
    """The rest of the body, provided that all of the missing features are switched off."""
    for name, (reason, off) in _FIELDS.items():
        value = body.get(name)
        is_off = value in (None, *off) or (name in _OFF_BELOW_ZERO and isinstance(value, int | float) and value < 0)
        if not (is_off or value in map(body.get, _OTHER_NAMES.get(name, ()))):
            raise RequestError(f"{name} cannot be honoured: {reason}. Leave it out.", name)
    return {name: value for name, value in body.items() if name not in _FIELDS and name not in _HARMLESS}
