"""The actor. It travels as code and needs only Python, so that it can say what a node lacks."""

import importlib.metadata
import os
import pickle
import sys
import traceback
from typing import Any

from loadstone.cluster.release import release


class Shell:
    def __init__(self, wanted: str, recipe: bytes) -> None:
        """`wanted` is a release, or only its version number."""
        self._fault: tuple[str, Any] | None = None
        _see_only_own_gpus()
        version = wanted.partition("+")[0]
        try:
            if (found := importlib.metadata.version("loadstone") if wanted == version else release()) != wanted:
                raise ImportError(f"It has Loadstone {found}, and the server has {wanted}")
            make, arguments = pickle.loads(recipe)
        except ImportError as error:
            cause = (
                "Loadstone is not installed" if isinstance(error, importlib.metadata.PackageNotFoundError) else error
            )
            install = f"{sys.executable} -m pip install 'loadstone[cluster]=={version}'"
            self._fault = ("unfit", f"{cause}. Install the server's there, as by {install}")
            return
        try:
            self._held = make(*arguments)
        except Exception as error:
            self._fault = _raised(error)

    def call(self, method: str, arguments: bytes) -> tuple[str, Any]:
        if self._fault:
            return self._fault
        try:
            return "returned", _pickled(getattr(self._held, method)(*pickle.loads(arguments)))
        except Exception as error:
            return _raised(error)


def _see_only_own_gpus() -> None:
    """Some clusters tell Ray to leave all of a node's in sight, and those include other jobs'."""
    if names := [name for name in os.environ if name.startswith("RAY_EXPERIMENTAL_NOSET_")]:
        from ray._private.utils import set_visible_accelerator_ids

        for name in names:
            del os.environ[name]
        set_visible_accelerator_ids()


def _pickled(value: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(value))


def _raised(error: Exception) -> tuple[str, bytes]:
    from loadstone.errors import LoadstoneError

    story = "".join(traceback.format_exception(error))
    if not isinstance(error, LoadstoneError):
        error.add_note(f"In the worker:\n{story}")
    try:
        pickle.loads(pickled := _pickled(error))
    except Exception:
        pickled = _pickled(RuntimeError(story))
    return "raised", pickled
