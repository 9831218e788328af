"""What a file's name says about it."""

import re

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "merges.txt")
TOKENIZER_FILES = (*VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
TEMPLATE_FOLDER = "additional_chat_templates"
QUANTISATION_FILES = ("quantize_config.json", "quant_config.json")
"""Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them."""
BESIDE_WEIGHTS = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, *QUANTISATION_FILES, *TOKENIZER_FILES, *TEMPLATE_FILES)
"""Every file that may be read with a folder's weights."""
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
USUAL_SAFETENSORS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

# A variant's index is model.safetensors.index.fp16.json.
_INDEX = re.compile(r".*\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json", re.IGNORECASE)
_TRAINING_STATE = r"(training_args|optimizer|scheduler|scaler|rng_state|random_states|sampler)([._-].*)?|.*optim_states"
_CONVERTED = r"(decoder|encoder)\..+|openvino_.*"
_NO_MODEL = re.compile(
    rf"({_TRAINING_STATE})\.(?!gguf)\w+|adapter_model\.\w+|({_CONVERTED})\.(pt|bin)|.*mmproj.*\.gguf"
)
_PIECE = re.compile(r"(.*\.gguf)(\.part\d+of\d+|-split-[a-z]+)", re.IGNORECASE)
_QUANTISATION = re.compile(r"(?<![a-z0-9])([it]?q\d|b?fp?(16|32))")


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def cut_from(name: str) -> str | None:
    """The GGUF of which this is a stretch of bytes, cut off to fit the hub's limit on a file's size."""
    match = _PIECE.fullmatch(name)
    return match[1] if match else None


def holds_tensors(name: str) -> bool:
    return name.lower().endswith(WEIGHT_SUFFIXES)


def is_no_model(name: str) -> bool:
    """Whether these tensors only accompany a model: training state, a converter's pieces, a vision projector."""
    lower = name.lower()
    # Models that were quantised with an importance matrix say so too, beside their type.
    return bool(_NO_MODEL.fullmatch(lower) or ("imatrix" in lower and not _QUANTISATION.search(lower)))


def in_order(name: str) -> list[str]:
    """A sort key by which checkpoint-500 comes before checkpoint-1000."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]
