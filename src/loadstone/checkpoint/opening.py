"""From what the user typed to a Checkpoint."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from loadstone.checkpoint.checkpoint import Checkpoint
from loadstone.checkpoint.files import unreadable
from loadstone.checkpoint.local import open_local
from loadstone.checkpoint.location import local_path
from loadstone.checkpoint.messages import printable, refusal
from loadstone.progress import Progress, no_progress


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
    approve: Callable[[Mapping[str, Any]], None] | None = None,
    weights: bool = True,
) -> Checkpoint:
    """Read the headers of a folder, a file or a hub id, or raise CheckpointError.

    `overrides` replaces top-level keys of config.json, or of a GGUF's metadata. `approve` sees a hub model's
    config.json before its weights are fetched, and may raise. `weights=False` is for tokenizers: neither weights
    nor config.json are needed, unless the tokenizer is inside a GGUF.
    """
    name = os.fspath(model)
    try:
        path = local_path(model)
        if path is not None:
            if revision is not None:
                raise refusal(
                    name,
                    f"The revision {printable(revision)} was asked for, but a local path has no revisions.",
                    "Leave the revision out, or give the model's hub id.",
                )
            return open_local(path, name, overrides or {}, weights)
    except OSError as error:
        raise unreadable(Path(error.filename or name), error, name) from error

    from loadstone.checkpoint.hub import open_from_hub  # huggingface_hub is slow to import.

    return open_from_hub(name, revision, download_dir, overrides or {}, progress, approve, weights)
