"""Brings each kind of vocabulary file into the form of tokenizer.json, as transformers reads it."""

import base64
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenizers import AddedToken

from loadstone.checkpoint import Checkpoint, read_json, read_text
from loadstone.checkpoint.files import DamagedFile, reading
from loadstone.text import piece_file
from loadstone.text.faults import TokenizerFault
from loadstone.text.hf_classes import (
    AS_DESCRIBED,
    BYTE_LEVEL,
    GEMMA,
    GPT2,
    LLAMA,
    MARK_SPACES,
    T5,
    Json,
    as_built_by,
    class_of,
    declared_class,
    fits,
    sentinels,
    spaces_step,
    splits_alike,
)
from loadstone.text.piece_file import Kind, PieceFile, PieceRules
from loadstone.text.pieces import PieceSplitter
from loadstone.text.spelling import SPACE_MARK

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    file_name: str
    class_name: str
    description: Json
    splitter: PieceSplitter | None = None
    """Stands in for the description's model."""
    config: Json = field(default_factory=dict)
    """What holds unless tokenizer_config.json says otherwise."""
    added_flags: Mapping[str, bool] = field(default_factory=dict)
    """What holds for each numbered added token, whatever the files say."""


def source_of(checkpoint: Checkpoint, config: Json, added: Mapping[int, AddedToken]) -> Source:
    name, folder = class_of(config, checkpoint.settings), checkpoint.path
    if (folder / "tokenizer.json").exists():
        return _from_description(read_json(folder / "tokenizer.json", checkpoint.name), name, config)
    piece_names = ("spiece.model", "tokenizer.model") if name == T5 else ("tokenizer.model", "spiece.model")
    pieces = next((folder / each for each in piece_names if (folder / each).exists()), None)
    if (folder / "vocab.json").exists() and (pieces is None or name in BYTE_LEVEL):
        return _from_merges(checkpoint, name or declared_class(config, checkpoint.settings) or GPT2, config)
    if pieces is not None:
        return _from_pieces(pieces.name, _read_pieces(pieces, checkpoint.name), name, config, added)
    if (folder / "tekken.json").exists():
        raise TokenizerFault("There is no tokenizer.json, and tekken.json alone is not supported.")
    raise TokenizerFault("There is no tokenizer.json, tokenizer.model, spiece.model or vocab.json.")


def _from_description(description: Json, name: str, config: Json) -> Source:
    if not isinstance(description.get("model"), dict) or not description["model"].get("vocab"):
        raise TokenizerFault("tokenizer.json holds no vocabulary.")
    name = name if fits(name, description) else AS_DESCRIBED
    built = as_built_by(name, description, config)
    if name in BYTE_LEVEL and not splits_alike(built, description):
        logger.info(
            "As in transformers 5, words are split as %s does, though tokenizer.json says otherwise. "
            "To follow the file, see docs/text.md.",
            name,
        )
    return Source("tokenizer.json", name, built)


def _from_merges(checkpoint: Checkpoint, name: str, config: Json) -> Source:
    if name not in BYTE_LEVEL:
        raise TokenizerFault(f"vocab.json does not say how text is split into words, and {name!r:.60} is not known.")
    if not (checkpoint.path / "merges.txt").exists():
        raise TokenizerFault("There is a vocab.json, but not the merges.txt that belongs to it.")
    if not (vocab := read_json(checkpoint.path / "vocab.json", checkpoint.name)):
        raise TokenizerFault("vocab.json holds no vocabulary.")
    lines = read_text(checkpoint.path / "merges.txt", checkpoint.name).split("\n")
    merges = [merge for line in lines if (merge := line.strip(" ")) and not line.startswith("#version")]
    return Source("vocab.json", name, as_built_by(name, {"model": {"vocab": vocab, "merges": merges}}, config))


def _read_pieces(path: Path, model_name: str) -> PieceFile:
    with reading(path, model_name) as (file, size):
        if size > piece_file.MAX_FILE_BYTES:
            raise DamagedFile(f"has {size:,} bytes, and the limit is {piece_file.MAX_FILE_BYTES:,}")
        content = file.read(size)
    try:
        return piece_file.parsed(content)
    except ValueError as error:
        raise TokenizerFault(f"{path.name} is not a SentencePiece model that can be used: {error}.") from None


def _from_pieces(file_name: str, file: PieceFile, name: str, config: Json, added: Mapping[int, AddedToken]) -> Source:
    if name == T5 and file.rules.unigram:
        vocab = [*zip(file.pieces, file.scores, strict=True), *((text, 0.0) for text in reversed(sentinels(config)))]
        normalizer = {"type": "Sequence", "normalizers": _charsmap_steps(file.rules)}
        return Source(file_name, T5, as_built_by(T5, {"model": {"vocab": vocab}, "normalizer": normalizer}, config))

    # A fine-tune can give a spare piece a new text.
    known = set(file.pieces) if added else set()
    renamed = {i: token.content for i, token in added.items() if token.content not in known}
    pieces = [renamed.get(token_id, piece) for token_id, piece in enumerate(file.pieces)] if renamed else file.pieces
    file = replace(file, pieces=pieces)
    if name in (LLAMA, GEMMA) and not file.rules.unigram:
        return _rebuilt_pieces(file_name, file, name, config)
    return _pieces_as_described(file_name, file, config, {token.content for token in added.values() if token.special})


def _rebuilt_pieces(file_name: str, file: PieceFile, name: str, config: Json) -> Source:
    """These classes join pieces in the order of their ids, whatever their scores."""
    ids = dict(zip(file.pieces, range(len(file.pieces)), strict=True))
    scores = _by_rank(file.pieces)
    for token_id, kind in file.unusual_kinds.items():
        if kind != Kind.USER_DEFINED:
            del scores[file.pieces[token_id]]
    unknown_id = file.role_ids.get("unk_token") if name == GEMMA else None
    splitter = PieceSplitter(ids, scores, PieceRules(byte_fallback=True), unknown_id)
    description = as_built_by(name, {"model": {"vocab": ids, "merges": []}}, config)
    listed = _marked_pieces(file, Kind.CONTROL, Kind.USER_DEFINED)
    return Source(file_name, name, description, splitter, {"additional_special_tokens": listed})


def _pieces_as_described(file_name: str, file: PieceFile, config: Json, special: set[str]) -> Source:
    rules, always = file.rules, config.get("legacy", True)
    ids = dict(zip(file.pieces, range(len(file.pieces)), strict=True))
    scores = {piece: file.scores[token_id] for piece, token_id in ids.items() if token_id not in file.unusual_kinds}
    if not rules.unigram:
        scores = _by_rank(sorted(scores, key=scores.__getitem__, reverse=True))
    kinds = file.unusual_kinds
    whole = [file.pieces[i] for i in kinds if kinds[i] == Kind.USER_DEFINED and file.pieces[i] not in special]
    own_rules = PieceRules(unigram=rules.unigram, byte_fallback=rules.byte_fallback, whole_pieces=whole)
    splitter = PieceSplitter(ids, scores, own_rules, file.role_ids.get("unk_token"))

    steps = _charsmap_steps(rules)
    if rules.squeezes_spaces:
        steps += [_replacing(r"\A +| +\z", ""), _replacing(" {2,}", " ")]
    if rules.marks_spaces:
        steps.append(MARK_SPACES)
    if rules.adds_space and always:  # Also before a text that starts with a space, which the next step would not do.
        steps.append(_replacing(rf"\A{SPACE_MARK}", SPACE_MARK * 2))
    spaces = spaces_step("never" if not rules.adds_space else "always" if always else "first")
    description = {
        "model": {"type": "Unigram" if rules.unigram else "BPE", "vocab": ids},
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": spaces if rules.adds_space else None,
        "decoder": spaces,
    }
    named: Json = {name: file.pieces[token_id] for name, token_id in file.role_ids.items()}
    defaults = {**named, "additional_special_tokens": _marked_pieces(file, Kind.CONTROL)}
    flags = {"normalized": False} if rules.adds_space else {}
    return Source(file_name, AS_DESCRIBED, description, splitter, defaults, flags)


def _by_rank(pieces: list[str]) -> dict[str, float]:
    return dict(zip(pieces, range(0, -len(pieces), -1), strict=True))


def _marked_pieces(file: PieceFile, *kinds: Kind) -> list[AddedToken]:
    return [
        AddedToken(file.pieces[token_id], normalized=False, special=kind == Kind.CONTROL)
        for token_id, kind in file.unusual_kinds.items()
        if kind in kinds
    ]


def _charsmap_steps(rules: PieceRules) -> list[Json]:
    encoded = base64.b64encode(rules.charsmap).decode()
    return [{"type": "Precompiled", "precompiled_charsmap": encoded}] if encoded else []


def _replacing(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
