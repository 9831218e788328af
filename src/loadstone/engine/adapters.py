"""vLLM's way to choose an adapter from Python: by a LoRARequest, whose adapter is loaded when it is first used."""

import itertools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from loadstone.checks import FLAG, TEXT, Rule, whole
from loadstone.engine.requests import Request
from loadstone.engine.settings import EngineSettings, Location
from loadstone.errors import RequestError

USUALLY_KEPT = 8
"""How many idle adapters stay in memory, unless max_loras says."""

_PATH = Rule("a path or a hub id", lambda value: isinstance(value, str | os.PathLike) and bool(os.fspath(value)))
_RULES = {"lora_name": TEXT, "lora_int_id": whole(1), "lora_path": _PATH, "load_inplace": FLAG}


@dataclass(frozen=True)
class LoRARequest:
    """Chooses the adapter at `lora_path`. Its files are read again under another `lora_int_id`, or `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: Location = ""
    base_model_name: str | None = None
    """A label, as in vLLM. The base is always the loaded model."""
    load_inplace: bool = False

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            if fault := rule.fault(name, getattr(self, name)):
                raise RequestError(fault, "lora_request")


@dataclass(frozen=True, eq=False)
class _Held:
    """An adapter stays in memory for as long as this object does."""

    number: int

    def given_to(self, request: Request) -> Request:
        """A request that keeps this object, even if its stream outlives the library."""
        adapted = replace(request, adapter=self.number)
        weakref.finalize(adapted, id, self).atexit = False
        return adapted


class AdapterLibrary:
    """Keeps the adapters that were used last, and those of all requests that still exist. Any thread may use it."""

    def __init__(
        self,
        settings: EngineSettings,
        numbers: Mapping[str, int],
        load: Callable[[int, Location], None],
        drop: Callable[[int], None],
    ) -> None:
        """`numbers` are those of lora_modules. `load` gives a number to the adapter at that place."""
        modules = settings.lora_modules or {}
        self._unclaimed = {(name, os.fspath(modules[name])): number for name, number in numbers.items()}
        self._load, self._drop, self._kept = load, drop, settings.max_loras or USUALLY_KEPT
        # No number is given twice, since cached prefixes go by it and outlive their adapter.
        self._numbers = itertools.count(len(numbers) + 1)
        self._lock = threading.Lock()
        self._named: dict[tuple[int, str], _Held] = {}
        self._recent: OrderedDict[tuple[int, str], _Held] = OrderedDict()
        self._loaded: weakref.WeakValueDictionary[tuple[int, str], _Held] = weakref.WeakValueDictionary()

    def apply(self, requests: list[Request], choices: Sequence[LoRARequest | None]) -> list[Request]:
        """The same requests, each with its adapter. One that cannot be loaded raises CheckpointError."""
        with self._lock:
            held = {choice: self._hold(choice) for choice in dict.fromkeys(choices) if choice}
        pairs = zip(requests, choices, strict=True)
        return [held[choice].given_to(request) if choice else request for request, choice in pairs]

    def _hold(self, choice: LoRARequest) -> _Held:
        path = os.fspath(choice.lora_path)
        key = (choice.lora_int_id, path)
        if choice.load_inplace:
            self._unclaimed.pop((choice.lora_name, path), None)
            self._named.pop(key, None)
            self._loaded.pop(key, None)
        elif number := self._unclaimed.pop((choice.lora_name, path), None):
            self._named[key] = _Held(number)
        if key in self._named:
            return self._named[key]
        if (held := self._loaded.get(key)) is None:
            number = next(self._numbers)
            self._load(number, choice.lora_path)
            held = self._loaded[key] = _Held(number)
            weakref.finalize(held, self._drop, number).atexit = False  # The engine may still be running then.
        self._recent[key] = held
        self._recent.move_to_end(key)
        if len(self._recent) > self._kept:
            self._recent.popitem(last=False)
        return held
