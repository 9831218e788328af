"""A folder's tokenizer files and chat templates: copied, or made from a GGUF's metadata."""

import codecs
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from loadstone.checkpoint import Checkpoint, printable, read_json
from loadstone.checkpoint.names import TEMPLATE_FOLDER, TOKENIZER_FILES
from loadstone.convert.errors import unconvertible
from loadstone.text.hf_classes import class_of
from loadstone.text.spelling import SPACE_MARK, byte_level_bytes
from loadstone.text.vocabulary import Vocabulary

_GENERAL_CLASS = "PreTrainedTokenizerFast"
"""It takes tokenizer.json as it is. A family's own class puts its usual rules in place of the file's."""


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def copy_tokenizer(source: Checkpoint, vocabulary: Vocabulary, model_type: str, folder: Path) -> None:
    for name in TOKENIZER_FILES:
        if (source.path / name).is_file():
            # transformers cannot read past a byte order mark.
            (folder / name).write_bytes((source.path / name).read_bytes().removeprefix(codecs.BOM_UTF8))
    path = folder / "tokenizer_config.json"
    config = read_json(path, source.name) if path.exists() else {}
    # What the old family implied must be stated beside another, and a class whose code is not copied must go.
    name = class_of(config, source.settings)
    if "auto_map" in config or name != class_of(config, {"model_type": model_type}):
        stated = {"tokenizer_class": name or _GENERAL_CLASS}
        write_json(path, {**vocabulary.named_tokens, **{k: v for k, v in config.items() if k != "auto_map"}, **stated})


def write_tokenizer(vocabulary: Vocabulary, metadata: Mapping[str, Any], folder: Path) -> None:
    if vocabulary.spelling is byte_level_bytes:
        encoder = tokenizers.Tokenizer.from_str(vocabulary.encoder.to_str())
        encoder.decoder = decoders.ByteLevel()
    else:
        keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        encoder = (_unigram if keys["model"] == "t5" else _byte_pairs)(vocabulary, keys)
        encoder.add_tokens(list(vocabulary.added.values()))
        strip = [decoders.Strip(" ", left=1)] if vocabulary.strips_first_space else []
        steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        encoder.decoder = decoders.Sequence(steps)
    ends = {"before": vocabulary.leading_ids, "after": vocabulary.trailing_ids}
    added = [
        {"id": name, "ids": list(ids), "tokens": [vocabulary.token_of(i) for i in ids]}
        for name, ids in ends.items()
        if ids
    ]
    single = [piece for piece in ("before", "$A", "after") if ends.get(piece, True)]
    encoder.post_processor = processors.TemplateProcessing(single=single, special_tokens=added)
    (folder / "tokenizer.json").write_text(encoder.to_str(), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": _GENERAL_CLASS, **vocabulary.named_tokens})


def _byte_pairs(vocabulary: Vocabulary, keys: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """SentencePiece's rule, that the neighbours which make the best-scored piece join first, as a list of merges."""
    ids = {token: i for i in range(vocabulary.size) if (token := vocabulary.token_of(i))}
    stored = keys.get("scores") or [0.0] * vocabulary.size
    scores = {token: stored[i] for token, i in ids.items() if i not in vocabulary.added}
    if len(set(scores.values())) > 1:
        cuts = ((piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in cuts if left in scores and right in scores]
        # Ties go to the leftmost pair. In a run of spaces, which all score alike, that has the longest start.
        merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
    else:
        merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    unknown = vocabulary.named_tokens.get("unk_token")
    encoder = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoder.normalizer = vocabulary.encoder.normalizer
    return encoder


def _unigram(vocabulary: Vocabulary, keys: Mapping[str, Any]) -> tokenizers.Tokenizer:
    pieces = list(zip(keys["tokens"], map(float, keys["scores"]), strict=True))[: vocabulary.size]
    encoder = tokenizers.Tokenizer(models.Unigram(pieces, vocabulary.named_id("unk_token")))
    table = bytes(byte & 0xFF for byte in keys.get("precompiled_charsmap") or [])
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(table)] if table else []
    if squeezes := keys.get("remove_extra_whitespaces"):
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    encoder.normalizer = normalizers.Sequence(steps)
    scheme = "always" if squeezes or vocabulary.strips_first_space else "never"
    encoder.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
    return encoder


def write_templates(templates: Mapping[str, str], folder: Path) -> None:
    """As files, which transformers prefers to any in tokenizer_config.json."""
    for name, text in templates.items():
        if not re.fullmatch(r"\w[\w .-]{0,100}", name):
            raise unconvertible(
                f'The chat template "{printable(name)}" has a name that no file can have.',
                "Rename it, or give the one template that you need with --chat-template.",
            )
        path = folder / ("chat_template.jinja" if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace")
