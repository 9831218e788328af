"""The model that is to be converted, opened and audited as for running it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from loadstone.checkpoint import Checkpoint, Tensor, open_files
from loadstone.checkpoint.stamps import Opened
from loadstone.engine.defaults import ModelDefaults
from loadstone.engine.inspection import Audited, Findings, audit_opened, open_and_audit
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from loadstone.families.quiet import quietly
from loadstone.model.spec import ModelSpec, Weight
from loadstone.progress import Progress
from loadstone.text.from_folder import folder_templates, folder_vocabulary
from loadstone.text.from_gguf import gguf_templates, gguf_vocabulary
from loadstone.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Original:
    family: str
    spec: ModelSpec
    checkpoint: Checkpoint
    """With its tensors as the spec names them."""
    values: Mapping[Weight, Tensor]
    defaults: ModelDefaults
    text_source: Checkpoint
    """Where the tokenizer comes from."""
    vocabulary: Vocabulary
    templates: Mapping[str, str]
    """Without the stand-in that a model with no template is given."""
    files: Opened

    @property
    def end_ids(self) -> frozenset[int]:
        return self.defaults.end_ids | self.vocabulary.end_ids

    def inputs(self) -> Iterator[Path]:
        """Every file that is read, and the folders of those that need others beside them."""
        for checkpoint in (self.checkpoint, self.text_source):
            yield from (checkpoint.path, *checkpoint.files)
            if checkpoint.layout == "hf":
                for folder in {checkpoint.path, *(file.parent for file in checkpoint.files)}:
                    yield from (folder, *(path for path in folder.iterdir() if _is_read(path)))


def _is_read(path: Path) -> bool:
    return path.suffix in (".json", ".jinja", ".model", ".txt")


def open_original(settings: EngineSettings, other_files: Sequence[str], progress: Progress) -> Original:
    """`other_files` are the rest of a pattern that a shell has expanded."""
    found = Findings()
    audited = _audit_files(settings, other_files, found) if other_files else open_and_audit(settings, progress, found)
    model, text_source = found.description, found.tokenizer_checkpoint
    assert model and text_source

    is_gguf = text_source.layout == "gguf"
    with quietly():
        vocabulary = gguf_vocabulary(text_source.settings) if is_gguf else folder_vocabulary(text_source)
    if settings.chat_template is not None:
        templates = {"default": settings.chat_template}
    else:
        stored = gguf_templates(text_source.settings) if is_gguf else folder_templates(text_source)
        templates = {name: text for name, text in stored.items() if text}
    values, defaults = audited.tensors, audited.defaults
    return Original(
        model.family, model.spec, model.checkpoint, values, defaults, text_source, vocabulary, templates, audited.files
    )


def _audit_files(settings: EngineSettings, other_files: Sequence[str], found: Findings) -> Audited:
    if settings.revision is not None:
        raise SettingsError("--revision is for a hub id, and local files have no revisions. Leave it out.")
    checkpoint = open_files([Path(name) for name in (settings.model, *other_files)], settings.hf_overrides)
    return audit_opened(checkpoint, settings, found)
