"""Fields of OpenAI, vLLM, Aphrodite and llama.cpp that would change the result, and are refused when switched on."""

from typing import Any

from loadstone.errors import RequestError
from loadstone.server.wire import Json

# For each feature that is missing: its fields, and the values besides null with which they ask for nothing.
_MISSING: dict[str, dict[str, tuple[Any, ...]]] = {
    "the server runs no tools of its own": {
        "web_search_options": (),
    },
    "structured output is not supported": {
        "response_format": ({"type": "text"},),
        "structured_outputs": ({},),
        "structural_tag": (),
        "guided_json": (),
        "guided_regex": ("",),
        "guided_choice": ([],),
        "guided_grammar": ("",),
        "grammar": ("",),
        "json_schema": (),
    },
    "searching among answers is not supported": {"best_of": (1,), "use_beam_search": (False,), "length_penalty": (1,)},
    "filling in the middle is not supported": {"suffix": ("",)},
    "only text is supported": {"modalities": (["text"],), "audio": (), "prompt_embeds": ()},
    "this server calls it repetition_penalty": {"repeat_penalty": (1,)},
    "this server calls it max_tokens": {"n_predict": (-1,)},
    "this server calls it logprobs": {"n_probs": (0,)},
    "that sampler is not supported": {
        "custom_token_bans": ([], ""),
        "dry_multiplier": (0,),
        "dynatemp_max": (0,),
        "dynatemp_min": (0,),
        "dynatemp_range": (0,),
        "epsilon_cutoff": (0,),
        "eta_cutoff": (0,),
        "logits_processors": ([],),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "no_repeat_ngram_size": (0,),
        "nsigma": (0,),
        "sampler_order": ([],),
        "sampler_priority": ([],),
        "skew": (0,),
        "smoothing_factor": (0,),
        "temperature_last": (False,),
        "tfs": (1,),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "typical_p": (1,),
        "xtc_probability": (0,),
    },
    "that option is not supported": {
        "lora": ([],),
        "repetition_detection": (),
        "thinking_token_budget": (),
        "truncation_side": ("left",),
        "verbosity": ("medium",),
    },
}
_FIELDS = {name: (reason, off) for reason, fields in _MISSING.items() for name, off in fields.items()}


def without_unsupported(body: Json) -> Json:
    """The rest of the body, provided that all of these fields are switched off."""
    for name, (reason, off) in _FIELDS.items():
        if body.get(name) not in (None, *off):
            raise RequestError(f"{name} cannot be honoured: {reason}. Leave it out.", name)
    return {name: value for name, value in body.items() if name not in _FIELDS}
