"""Fields of OpenAI, vLLM, Aphrodite and llama.cpp that have no effect here.

Those that would change the result are refused when they are switched on. The others are dropped without a word.
"""

from typing import Any

from loadstone.errors import RequestError
from loadstone.server.wire import Json

# For each feature that is missing: its fields, and the values besides null with which they ask for nothing.
_MISSING: dict[str, dict[str, tuple[Any, ...]]] = {
    "the server runs no tools of its own": {"web_search_options": ()},
    "beam search is not supported": {"use_beam_search": (False,), "length_penalty": (1,)},
    "filling in the middle is not supported": {"suffix": ("",)},
    "only text is supported": {"modalities": (["text"],), "audio": (), "prompt_embeds": (), "mm_payload": ()},
    "this server calls it logprobs": {"n_probs": (0,)},
    "this server calls it n": {"n_cmpl": (1,)},
    "an adapter is chosen by its name in model": {"lora": ([],)},
    "/tokenize shows what a chat becomes": {"return_prompt_text": (False,)},
    "that sampler is not supported": {
        "adaptive_target": (-1,),
        "logits_processors": ([],),
        "min_keep": (0, 1),
        "token_ban_ranges": ([],),
        "watermarking": (False,),
    },
    "that option is not supported": {
        "ec_transfer_params": ({},),
        "kv_transfer_params": ({},),
        "logprob_token_ids": ([],),
        "n_indent": (0,),
        "post_sampling_probs": (False,),
        "repetition_detection": (),
        "return_weight_versions": (False,),
        "t_max_predict_ms": (-1, 0),
        "thinking_token_budget": (-1,),
        "verbosity": ("medium",),
        "vllm_xargs": ({},),
    },
}
_FIELDS = {name: (reason, off) for reason, fields in _MISSING.items() for name, off in fields.items()}

# Labels, hints about speed, and settings of the features above.
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store", "session_id"),
    *("service_tier", "priority", "prediction", "prompt_cache_key", "prompt_cache_retention", "stream_interval"),
    *("cache_prompt", "id_slot", "n_keep", "timings_per_token", "return_progress"),
    *("early_stopping", "adaptive_decay", "media_io_kwargs", "mm_processor_kwargs", "return_mm_kwargs"),
    *("return_token_offsets", "routed_experts_prompt_start"),
}


def without_unsupported(body: Json) -> Json:
    """The rest of the body, provided that all of the missing features are switched off."""
    for name, (reason, off) in _FIELDS.items():
        if body.get(name) not in (None, *off):
            raise RequestError(f"{name} cannot be honoured: {reason}. Leave it out.", name)
    return {name: value for name, value in body.items() if name not in _FIELDS and name not in _HARMLESS}
