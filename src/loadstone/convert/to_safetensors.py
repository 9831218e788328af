"""Plans a folder that transformers loads."""

from functools import partial
from pathlib import Path
from typing import Any

from loadstone.checkpoint import Tensor, open_checkpoint, printable
from loadstone.checkpoint.encodings import FLOATS
from loadstone.convert.errors import unconvertible
from loadstone.convert.hf_settings import SINCE_TRANSFORMERS_5, hf_settings
from loadstone.convert.kept_config import TOKEN_IDS, kept_config
from loadstone.convert.matching import same_values
from loadstone.convert.original import Original
from loadstone.convert.probes import text_that_differs, warn_of_spaces
from loadstone.convert.shards import write_shards
from loadstone.convert.sizes import tidy
from loadstone.convert.stream import Plan, Planned, Stream
from loadstone.convert.tokenizer_files import copy_tokenizer, write_json, write_templates, write_tokenizer
from loadstone.convert.translation import family_of, sketch, translated
from loadstone.families import describe
from loadstone.model.spec import Experts, parts_of
from loadstone.text.faults import reported_as
from loadstone.text.from_folder import folder_vocabulary

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TOKENIZER_BYTES_PER_TOKEN = 200


def plan_safetensors(original: Original, encoding: str | None, shard_bytes: int) -> Plan:
    config = hf_settings(original) if original.checkpoint.layout == "gguf" else kept_config(original)
    output = sketch(original, "hf", config, _tables(original, config) | _stacks(original))
    tensors = translated(original, output, f"transformers' {config['model_type']}")
    planned = [Planned(tensor, encoding or _exact_encoding(tensor)) for tensor in tensors.values()]
    # transformers gives every tensor this one type. Only float32 holds the values of several.
    encodings = {each.encoding for each in planned if len(each.tensor.shape) > 1}
    config |= dict.fromkeys(("dtype", "torch_dtype"), _DTYPES[encodings.pop() if len(encodings) == 1 else "F32"])
    write = partial(_write, original, config, planned, shard_bytes)
    return Plan(planned, _TOKENIZER_BYTES_PER_TOKEN * original.vocabulary.size, write)


def _tables(original: Original, config: dict[str, Any]) -> dict[str, Tensor]:
    """A table that is shared is written once, under its usual name, whatever names it had."""
    spec, values = original.spec, original.values
    usual = describe(sketch(original, "hf", config, {})).spec.embedding.table.hf.name
    table, head = values[spec.embedding.table], values[spec.head.linear.weight]
    tables = {usual: table}
    if not same_values(head, table):
        tables["lm_head.weight"] = head
        if spec.encoder is None:  # In T5 this setting also says whether the head is scaled.
            config["tie_word_embeddings"] = False
    if spec.encoder and not same_values(for_encoder := values[spec.encoder.embedding.table], table):
        tables |= {"encoder.embed_tokens.weight": for_encoder, "decoder.embed_tokens.weight": table}
    return tables


def _stacks(original: Original) -> dict[str, Tensor]:
    """Only their names count, which say that experts are to be stacked."""
    architecture = family_of(original).gguf_architecture
    if architecture not in SINCE_TRANSFORMERS_5:
        return {}
    module = "experts" if architecture == "gemma4" else "mlp.experts"
    return {
        f"model.layers.{index}.{module}.gate_up_proj": original.values[experts.router.weight]
        for index, layer in enumerate(original.spec.layers)
        for experts in parts_of(layer, Experts)
    }


def _exact_encoding(tensor: Tensor) -> str:
    return tensor.encoding if tensor.encoding in FLOATS else "F32"


def _write(
    original: Original, config: dict[str, Any], tensors: list[Planned], shard_bytes: int, folder: Path, stream: Stream
) -> None:
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", _generation(original, config))
    if original.text_source.layout == "gguf":
        write_tokenizer(original.vocabulary, original.text_source.settings, folder)
    else:
        copy_tokenizer(original.text_source, original.vocabulary, config["model_type"], folder)
    write_templates(original.templates, folder)
    _check_tokenizer(original, folder)
    write_shards(folder, tensors, shard_bytes, stream)


def _generation(original: Original, config: dict[str, Any]) -> dict[str, Any]:
    if original.checkpoint.layout == "hf":
        start = {"decoder_start_token_id": encoder.start_token} if (encoder := original.spec.encoder) else {}
        return {**original.checkpoint.generation, **start, **_more_ends(original)}
    generation = {key: config[key] for key in (*TOKEN_IDS, "decoder_start_token_id") if config.get(key) is not None}
    if ends := sorted(original.end_ids):
        generation["eos_token_id"] = ends
    sampling = {
        "max_new_tokens" if name == "max_tokens" else name: value if isinstance(value, int) else tidy(value)
        for name, value in original.defaults.sampling.items()
    }
    if sampling.get("top_k", 0) < 0:  # For transformers, only 0 means all.
        sampling["top_k"] = 0
    if sampling.get("temperature") == 0:
        kept = {name: sampling[name] for name in ("repetition_penalty", "max_new_tokens") if name in sampling}
        return generation | {"do_sample": False} | kept
    return generation | ({"do_sample": True} if sampling else {}) | sampling


def _more_ends(original: Original) -> dict[str, Any]:
    """transformers stops only at those listed here, and a tokenizer from an adapter or --tokenizer brings its own."""
    listed = original.defaults.end_ids
    more = {end for end in original.end_ids - listed if end < original.spec.vocab_size}
    return {"eos_token_id": [*sorted(listed), *sorted(more)]} if more else {}


def _check_tokenizer(original: Original, folder: Path) -> None:
    fix = "Give the model's original tokenizer, as a folder or a hub id, with --tokenizer."
    with reported_as(lambda error: unconvertible(f"The tokenizer cannot be written ({printable(error)}).", fix)):
        written = folder_vocabulary(open_checkpoint(folder, weights=False))
    if text := text_that_differs(original.vocabulary, written):
        raise unconvertible(f'In a folder, the tokenizer would give "{printable(text)}" other tokens.', fix)
    warn_of_spaces(original.vocabulary, written)
