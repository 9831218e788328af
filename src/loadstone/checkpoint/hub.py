"""Fetching the files that a model needs from the Hugging Face hub, into its usual cache."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import constants, hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from loadstone.checkpoint.checkpoint import Checkpoint
from loadstone.checkpoint.hub_failures import HUB_FAILURES, explain
from loadstone.checkpoint.local import open_chosen, open_local, read_config
from loadstone.checkpoint.messages import printable, refusal
from loadstone.checkpoint.weight_set import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    VOCABULARY_FILES,
    choose_for_tokenizer,
    choose_weights,
    is_gguf_name,
    shards_in_index,
)
from loadstone.errors import CheckpointError
from loadstone.progress import Progress, no_progress

logger = logging.getLogger(__name__)

_BESIDE_WEIGHTS = (
    *(CONFIG, GENERATION_CONFIG, *VOCABULARY_FILES),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)


def open_from_hub(
    repo_id: str,
    revision: str | None,
    download_dir: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any],
    progress: Progress,
    approve: Callable[[Mapping[str, Any]], None] | None,
    weights: bool,
) -> Checkpoint:
    cache = os.fspath(download_dir or constants.HF_HUB_CACHE)
    try:
        # Unlike the calls that list a repository's tree, this one takes a time limit.
        info = model_info(repo_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except HUB_FAILURES as error:
        return _open_cached(repo_id, revision, cache, overrides, weights, error)
    snapshot = _Snapshot(repo_id, revision, info.sha, cache)
    names = {file.rfilename for file in info.siblings or () if "/" not in file.rfilename}
    chosen = (choose_weights if weights else choose_for_tokenizer)(names, repo_id)

    needed = [name for name in _BESIDE_WEIGHTS if name in names]
    if chosen and is_gguf_name(chosen):
        needed = [chosen]
        if not weights and snapshot.missing_sizes(needed):
            raise refusal(
                repo_id,
                f"The only tokenizer here is inside {printable(chosen)}, with the weights, which is not downloaded.",
                "Load the model once, or take the tokenizer from the repository that it was converted from.",
            )
    elif chosen:
        if CONFIG not in names:
            raise refusal(repo_id, f"This repository has no {CONFIG}.", "Use one that transformers can load.")
        config = read_config(snapshot.fetch([CONFIG]), repo_id, overrides)
        if approve:
            approve(config)
        needed += shards_in_index(snapshot.fetch([INDEX]) / INDEX, names, repo_id) if chosen == INDEX else [chosen]
    elif not needed:
        raise refusal(repo_id, "This repository has no tokenizer files.", "Give the id of the original model.")

    folder = snapshot.fetch(needed, progress)
    snapshot.record_revision(needed[0])
    return open_chosen(folder, chosen, repo_id, overrides, weights)


def _open_cached(
    repo_id: str, revision: str | None, cache: str, overrides: Mapping[str, Any], weights: bool, failure: Exception
) -> Checkpoint:
    """Open what an earlier download left, since `failure` stopped us from asking the hub."""
    problem = explain(failure, revision, cache)
    try:
        # With no patterns, a copy is not held to be incomplete for lack of files that we never fetch.
        folder = snapshot_download(
            repo_id, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
        )
        checkpoint = open_local(Path(folder), repo_id, overrides, weights)
    except CheckpointError as incomplete:
        raise CheckpointError(repo_id, [problem, *incomplete.problems]) from failure
    except HUB_FAILURES:
        raise CheckpointError(repo_id, [problem]) from failure
    logger.info("%s Using the cached copy of %s.", problem.cause, repo_id)
    return checkpoint


@dataclass(frozen=True)
class _Snapshot:
    """One commit of a repository, so that files cannot come from two. Cached files need no request."""

    repo_id: str
    revision: str | None
    commit: str | None
    cache: str

    def missing_sizes(self, names: Sequence[str]) -> dict[str, int]:
        with self._explained():
            plans = [
                hf_hub_download(self.repo_id, name, revision=self.commit, cache_dir=self.cache, dry_run=True)
                for name in names
            ]
        return {plan.filename: plan.file_size or 0 for plan in plans if plan.will_download}

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        """Download those of `names` that are not cached, and return their folder."""
        sizes = self.missing_sizes(names)
        done, total = 0, sum(sizes.values())
        for name in names:
            bar = _bar_reporting_to(progress, done, total)
            with self._explained():
                path = hf_hub_download(self.repo_id, name, revision=self.commit, cache_dir=self.cache, tqdm_class=bar)
            done += sizes.get(name, 0)
        if total:
            progress("Downloading", total, total)
        return Path(path).parent

    def record_revision(self, cached_name: str) -> None:
        """Have the cache note which commit the revision means, for loading offline. Asking by name does that."""
        with self._explained():
            silent = _bar_reporting_to(no_progress, 0, 0)
            hf_hub_download(self.repo_id, cached_name, revision=self.revision, cache_dir=self.cache, tqdm_class=silent)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except HUB_FAILURES as error:
            # This error says only that the cache could not stand in for the request that failed.
            cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
            raise CheckpointError(self.repo_id, [explain(cause or error, self.revision, self.cache)]) from error


def _bar_reporting_to(progress: Progress, before: int, total: int) -> Any:
    """A class that huggingface_hub takes in place of tqdm for one file, and that draws nothing."""

    class Bar:
        def __init__(self, *, initial: int = 0, **_: object) -> None:
            self.done = before
            self.update(initial)

        def __enter__(self) -> Self:
            return self

        def update(self, nbytes: int) -> None:
            self.done += nbytes
            progress("Downloading", min(self.done, total), total)

        def ignore(self, *_: object, **__: object) -> None:
            """Without `update_transfer`, Xet would open a second bar, and bytes would count twice."""

        __exit__ = close = set_postfix_str = update_transfer = set_transfer_postfix_str = ignore

    return Bar
