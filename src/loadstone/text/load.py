"""Finds and loads a model's tokenizer."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from loadstone.checkpoint import Checkpoint, open_checkpoint
from loadstone.errors import CheckpointError, Problem
from loadstone.text.chat_forms import ChatForms
from loadstone.text.faults import USE_ANOTHER, TokenizerFault, reported_as
from loadstone.text.from_folder import folder_templates, folder_vocabulary
from loadstone.text.from_gguf import gguf_templates, gguf_vocabulary
from loadstone.text.known_ends import with_known_ends
from loadstone.text.stand_ins import stand_in_for
from loadstone.text.tokenizer import Tokenizer


def load_tokenizer(model: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a folder, a GGUF file or a hub id. No weights are read."""
    return tokenizer_of(open_checkpoint(os.fspath(model), weights=False))


def tokenizer_of(checkpoint: Checkpoint, *, chat_template: str | None = None) -> Tokenizer:
    """The checkpoint's tokenizer. `chat_template` is the text of a template to use in place of the model's."""

    def refusal(error: BaseException) -> CheckpointError:
        malformed = f"The tokenizer's data is malformed ({type(error).__name__}: {str(error)[:200]})."
        cause = str(error) if isinstance(error, TokenizerFault) else malformed
        return CheckpointError(checkpoint.name, [Problem(cause, USE_ANOTHER)])

    with reported_as(refusal), _without_collection():
        is_gguf = checkpoint.layout == "gguf"
        vocabulary = gguf_vocabulary(checkpoint.settings) if is_gguf else folder_vocabulary(checkpoint)
        vocabulary = with_known_ends(vocabulary)
        if chat_template is not None:
            templates, origin = {"default": chat_template}, "given"
        else:
            stored = gguf_templates(checkpoint.settings) if is_gguf else folder_templates(checkpoint)
            templates, origin = {name: text for name, text in stored.items() if text}, "the model's own"
        if not all(isinstance(text, str) for text in templates.values()):
            raise TokenizerFault("The chat template is not text.")
        family = str(checkpoint.settings.get("general.architecture" if is_gguf else "model_type"))
        return Tokenizer(vocabulary, ChatForms(vocabulary, templates, origin, stand_in_for(family, vocabulary)))


@contextmanager
def _without_collection() -> Iterator[None]:
    """A large vocabulary is half a million lists. Searching them for cycles takes as long as parsing them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
