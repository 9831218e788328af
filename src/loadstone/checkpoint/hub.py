"""Opening a repository on the Hugging Face hub as a folder, or else its cached copy."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants, hf_hub_url, model_info, snapshot_download

from loadstone.checkpoint.assembly import open_folder
from loadstone.checkpoint.checkpoint import Checkpoint
from loadstone.checkpoint.files import standing_in
from loadstone.checkpoint.folder import Folder
from loadstone.checkpoint.gguf import read_gguf
from loadstone.checkpoint.hub_failures import HUB_FAILURES, HubFailure, explain, failing_as_hub
from loadstone.checkpoint.hub_ranges import RemoteFile
from loadstone.checkpoint.hub_snapshot import Snapshot
from loadstone.checkpoint.messages import listing, printable, refusal
from loadstone.checkpoint.names import BESIDE_WEIGHTS, TEMPLATE_FOLDER, is_gguf_name
from loadstone.checkpoint.request import Request
from loadstone.checkpoint.stores import ollama_advice
from loadstone.errors import CheckpointError, Problem

logger = logging.getLogger(__name__)

_MAIN_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


def open_from_hub(repo_id: str, tag: str | None, request: Request) -> Checkpoint:
    cache = os.fspath(Path(request.download_dir or constants.HF_HUB_CACHE).expanduser())
    names: list[str] = []
    commit = None
    try:
        with failing_as_hub():
            # Unlike the calls that list a repository's tree, this one takes a time limit.
            info = model_info(repo_id, revision=request.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            if not re.fullmatch("[0-9a-f]{40}", commit := str(info.sha)):
                raise ValueError("its answer names no commit")
        names = [file.rfilename for file in info.siblings or ()]
        return open_folder(_Repository(Snapshot(repo_id, commit, cache), "", names, request), tag, request)
    except HubFailure as failure:
        problem = explain(failure.error, request.revision, cache)
    snapshot, checkpoint = _open_cached(repo_id, tag, cache, request, problem)
    logger.info("%s Using the cached copy of %s.", problem.cause, printable(request.name))
    if names and snapshot.name != commit:
        logger.warning("The cached copy is of commit %s, and the hub now has %s.", printable(snapshot.name), commit)
    if tag is None and request.weights:
        _warn_of_a_sideline(checkpoint, snapshot)
    if checkpoint.layout == "hf" and not checkpoint.adapter:
        lacking = [name for name in BESIDE_WEIGHTS if name in names and not (checkpoint.path / name).exists()]
        if lacking:
            logger.warning("The cached copy lacks %s, so the model runs without them.", listing(lacking))
    return checkpoint


def _warn_of_a_sideline(checkpoint: Checkpoint, snapshot: Path) -> None:
    """A cache has only what was asked for before, so its one set of weights need not be the repository's main one."""
    weights = checkpoint.files[-1 if checkpoint.adapter else 0].relative_to(snapshot).as_posix()
    if not _MAIN_WEIGHTS.fullmatch(weights):
        logger.warning(
            "Using %s, because it is what the cache has. Name it after a colon to be sure of getting it.",
            printable(weights),
        )


def _open_cached(
    repo_id: str, tag: str | None, cache: str, request: Request, problem: Problem
) -> tuple[Path, Checkpoint]:
    """Open what an earlier download left, since `problem` keeps us from the hub's files."""
    try:
        # With no patterns, a copy is not held to be incomplete for lack of files that we never fetch.
        folder = snapshot_download(
            repo_id, revision=request.revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
        )
        snapshot = Path(folder).absolute()
        return snapshot, open_folder(Folder(snapshot), tag, request)
    except CheckpointError as incomplete:
        raise CheckpointError(request.name, [problem, *incomplete.problems]) from None
    except HUB_FAILURES:
        raise refusal(request.name, problem.cause, problem.fix + ollama_advice(request.name)) from None


class _Repository(Folder):
    """A repository or one of its subfolders. `path` is its place in the cache."""

    is_remote = True

    def __init__(self, snapshot: Snapshot, prefix: str, names: Collection[str], request: Request) -> None:
        super().__init__(snapshot.path / prefix)
        self._snapshot, self._prefix, self._request = snapshot, prefix, request
        self._names = [name for name in names if not name.startswith((".", "/"))]

    @cached_property
    def files(self) -> set[str]:
        return {name for name in self._names if "/" not in name}

    @cached_property
    def subfolders(self) -> set[str]:
        return {name.partition("/")[0] for name in self._names if "/" in name}

    @cached_property
    def broken_links(self) -> set[str]:
        return set()

    def inside(self, subfolder: str) -> Folder:
        names = [name.partition("/")[2] for name in self._names if name.startswith(f"{subfolder}/")]
        return _Repository(self._snapshot, f"{self._prefix}{subfolder}/", names, self._request)

    def fetch(self, name: str) -> Path:
        self._snapshot.fetch_small([self._prefix + name])
        return self.path / name

    def fetch_model(self, weights: Sequence[str], alone: bool = False) -> None:
        request = self._request
        templates = [f"{TEMPLATE_FOLDER}/{name}" for name in sorted(self.inside(TEMPLATE_FOLDER).files)]
        beside = [] if alone else [*(name for name in BESIDE_WEIGHTS if name in self.files), *templates]
        if request.weights and not request.headers_only and weights and is_gguf_name(weights[0]):
            self._approve_gguf(weights[0])
        if request.headers_only:
            # The revision is not recorded: offline, it must go on meaning a commit whose weights are here.
            self._snapshot.fetch_small([self._prefix + name for name in beside])
        elif needed := [self._prefix + name for name in [*beside, *(weights if request.weights else ())]]:
            self._snapshot.fetch(needed, request.progress)
            self._snapshot.record_revision(request.revision, needed[0])

    def _approve_gguf(self, name: str) -> None:
        """Whatever keeps its header from being read here is reported by the download, or after it."""
        request, metadata = self._request, None
        if request.approve and not (self.path / name).exists():
            with suppress(HubFailure, CheckpointError), self.header_of(name):
                metadata, _ = read_gguf(self.path / name, request.name)
            if metadata and "general.architecture" in metadata:
                request.approve({**metadata, **request.overrides})

    def header_of(self, name: str) -> AbstractContextManager[None]:
        if (self.path / name).exists():
            return super().header_of(name)
        url = hf_hub_url(self._snapshot.repo_id, self._prefix + name, revision=self._snapshot.commit)
        return standing_in(self.path / name, RemoteFile(url).open)
