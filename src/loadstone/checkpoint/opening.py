"""From what the user typed to a Checkpoint."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loadstone.checkpoint.checkpoint import Adapter, Checkpoint
from loadstone.checkpoint.files import unreadable
from loadstone.checkpoint.folder import Folder
from loadstone.checkpoint.local import open_local, open_together
from loadstone.checkpoint.location import expanded, hub_id, matching_paths, tagged_folder
from loadstone.checkpoint.options import tagged
from loadstone.checkpoint.request import Request
from loadstone.checkpoint.stores import open_from_stores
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
    headers_only: bool = False,
) -> Checkpoint:
    """Read the headers of a model, named in any way that docs/files.md lists, or raise CheckpointError.

    `overrides` replaces top-level keys of config.json, or of a GGUF's metadata. `approve` sees a hub model's
    settings before its weights are fetched, and may raise. `weights=False` is for tokenizers: neither weights
    nor config.json are needed. With `headers_only` no weights are downloaded, so tensors may not be readable.
    """
    request = Request(
        os.fspath(model), overrides or {}, _open, revision, download_dir, progress, approve, weights, headers_only
    )
    return _open(request, is_path=not isinstance(model, str))


def open_adapter_alone(
    adapter: str | os.PathLike[str],
    *,
    download_dir: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
    headers_only: bool = False,
) -> Adapter:
    """Read the headers of a PEFT adapter, and leave the base that it names unopened."""
    request = Request(
        os.fspath(adapter), {}, None, None, download_dir, progress, headers_only=headers_only, adapter_alone=True
    )
    opened = _open(request, is_path=not isinstance(adapter, str)).adapter
    assert opened is not None
    return opened


def open_files(paths: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Checkpoint:
    """Open the files that a shell has expanded, as the shards of one model, with the config.json beside them."""
    if len(paths) == 1:
        return open_checkpoint(paths[0], overrides=overrides)
    name = f"{paths[0]} and {len(paths) - 1} more"
    with _explained(name):
        return open_together(paths, Request(name, overrides or {}, _open))


def _open(request: Request, is_path: bool = False) -> Checkpoint:
    with _explained(request.name):
        path = expanded(request.name)
        if path.exists():
            return open_local(path.absolute(), None, request)
        found = tagged_folder(path)
        if found and tagged(Folder(found[0]), found[1], request.name):
            return open_local(*found, request)
        # An adapter was trained on the hub's model, not on a store's quantised namesake.
        if not is_path and request.revision is None and request.open_base and (stored := open_from_stores(request)):
            return stored
        if found:  # For the refusal, which lists what it has.
            return open_local(*found, request)
        if paths := matching_paths(path):
            return open_together(paths, request)
        repository, tag = hub_id(request.name, is_path)

        from loadstone.checkpoint.hub import open_from_hub  # huggingface_hub is slow to import.

        return open_from_hub(repository, tag, request)


@contextmanager
def _explained(model_name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(Path(error.filename or model_name), error, model_name) from error
