"""cake's topology.yml, which says what layers each machine holds."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from loadstone.backends.choice import DEVICES, device_named
from loadstone.checkpoint.messages import listing, printable
from loadstone.cluster.lanes import Role
from loadstone.errors import SettingsError

logger = logging.getLogger(__name__)

MOST_BYTES = 1 << 17
MOST_WORKERS = 256
MOST_LAYERS = 4096
_MOST_FAULTS_SHOWN = 20

# cake also writes what it found out about a machine. We measure that ourselves.
_KEYS = ("host", "description", "layers", "role", "device", "vram_bytes", "tflops", "backend", "hostname", "os")
_ROLES: dict[str, Role] = {"": "both", "both": "both", "prefill": "prefill", "decode": "decode"}
_RANGE = re.compile(r"(.*\.)([0-9]{1,9})(?: *- *([0-9]{1,9}))?")


@dataclass(frozen=True)
class Entry:
    name: str
    host: str | None
    """In lower case, without its port."""
    port: int | None
    description: str
    role: Role
    layers: frozenset[int]
    """Counted as in a Share."""
    device: str = "auto"


Topology = tuple[Entry, ...]


def ranges_of(names: Sequence[str]) -> str:
    """Layers as a topology file would give them."""
    parts = [(stem, int(number)) for stem, _, number in (name.rpartition(".") for name in names)]
    runs = [list(run) for _, run in groupby(enumerate(parts), lambda each: (each[1][0], each[1][1] - each[0]))]
    return ", ".join(names[run[0][0]] + (f"-{run[-1][1][1]}" if run[1:] else "") for run in runs)


def runs_of(topology: Topology, role: Role, layers: int) -> list[tuple[Entry | None, range]]:
    """The stages of a lane, in order. None stands for the server's machine."""
    owners = {layer: entry for entry in topology if _meet(entry.role, role) for layer in entry.layers}
    runs = [(entry, list(run)) for entry, run in groupby(range(layers), owners.get)]
    return [(entry, range(run[0], run[-1] + 1)) for entry, run in runs]


def read_topology(path: str | os.PathLike[str], names: Sequence[str] | None = None) -> Topology:
    """`names` are the model's layers. Without them, only the form is checked, and no entry has any."""
    reader = _Reader(names)
    entries = tuple(reader.entries(_root(path)))
    if faults := [*reader.faults, *_clashes(entries, names or ())]:
        raise refusal(path, faults)
    if names is not None and reader.unknown_keys:
        logger.warning("The topology's keys %s have no effect.", listing(sorted(reader.unknown_keys)))
    if names is not None and not entries:
        logger.warning("The topology %s names no workers, so this machine holds every layer.", printable(path))
    return entries


def refusal(path: str | os.PathLike[str], faults: Sequence[str]) -> SettingsError:
    heading = f"Cannot use the topology {printable(path)}: {len(faults)} problem{'s' if faults[1:] else ''}"
    return SettingsError("\n  ".join([heading, *faults[:_MOST_FAULTS_SHOWN]]))


def _root(path: str | os.PathLike[str]) -> yaml.Node | None:
    """Nodes and not values, so that an alias is never copied and a name given twice can be seen."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111 (Path's raises for an unknown user.)
            content = file.read(MOST_BYTES + 1)
        if len(content) <= MOST_BYTES:
            root: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
            return root
        fault = f"It is larger than the limit of {MOST_BYTES:,} bytes. Use ranges, such as model.layers.0-15."
    except (OSError, ValueError) as error:
        fault = f"It cannot be read ({printable(getattr(error, 'strerror', error))}). Check the path."
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('"<byte string>", ', "").split())
        fault = f"It is not valid YAML: {printable(cause, 300)}"
    except RecursionError:
        fault = "It is nested too deeply. It needs three levels: workers, their keys, and layers."
    raise refusal(path, [fault])


class _Reader:
    def __init__(self, names: Sequence[str] | None) -> None:
        self.faults: list[str] = []
        self.unknown_keys: set[str] = set()
        self._names, self._layers_left = names, MOST_LAYERS
        self._numbers = {name.lower(): number for number, name in enumerate(names or ())}

    def entries(self, root: yaml.Node | None) -> Iterator[Entry]:
        if not isinstance(root, yaml.MappingNode):
            if _text(root) != "":
                self.faults.append("It must give each worker's name, and under that its host and layers.")
        elif len(root.value) > MOST_WORKERS:
            self.faults.append(f"It has {len(root.value)} workers, and the limit is {MOST_WORKERS}.")
        else:
            for key, value in root.value:
                if (name := _text(key)) and isinstance(value, yaml.MappingNode) and len(value.value) < 64:
                    yield self._entry(name, value)
                else:
                    self.faults.append(
                        f"Line {key.start_mark.line + 1} ({printable(name or 'no name')}) must be a worker's name, "
                        "with its host and layers indented under it."
                    )

    def _entry(self, name: str, node: yaml.MappingNode) -> Entry:
        shown, keys = printable(name), [(_text(key) or "").lower() for key, _ in node.value]
        given = {key: value for key, (_, value) in zip(keys, node.value, strict=True)}
        self.unknown_keys |= given.keys() - set(_KEYS)
        self.faults += [f"{shown} has {printable(key)} twice. Keep one." for key in given if keys.count(key) > 1]
        if "layers" not in given:
            self.faults.append(f"{shown} has no layers. List them, or write layers: [] for none.")
        if (role := _text(given.get("role"))) is None or (role := role.lower()) not in _ROLES:
            self.faults.append(f"The role of {shown} must be prefill, decode or both.")
        named = _text(given.get("device"))
        if named is None or (device := device_named(named or "auto")) is None:
            self.faults.append(f"The device of {shown} must be {DEVICES}.")
            device = "auto"
        host, port = self._address(shown, _text(given.get("host")))
        layers = frozenset(self._layers(shown, given.get("layers")))
        description = _text(given.get("description")) or ""
        return Entry(name, host, port, description, _ROLES.get(role or "", "both"), layers, device)

    def _address(self, worker: str, text: str | None) -> tuple[str | None, int | None]:
        if text == "":
            return None, None
        try:
            parts = urlsplit(f"//{text or ''}")
            if parts.hostname and re.fullmatch(r"[\w.:%\[\]-]+", text or ""):
                return parts.hostname, parts.port
        except ValueError:
            pass
        self.faults.append(f"The host of {worker} must be HOST or HOST:PORT, such as 192.168.1.2:10128.")
        return None, None

    def _layers(self, worker: str, node: yaml.Node | None) -> Iterator[int]:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node] if _text(node) != "" else []
        had_room, self._layers_left = self._layers_left >= 0, self._layers_left - len(items)
        if had_room and self._layers_left < 0:
            self.faults.append(f"It lists more than the limit of {MOST_LAYERS:,} layers or ranges.")
        for text in map(_text, items if self._layers_left >= 0 else ()):
            if not text or len(text) > 200:
                self.faults.append(f"The layers of {worker} must be a list of names, such as model.layers.0-15.")
            else:
                yield from self._range(f"{worker} lists {printable(text)}", text)

    def _range(self, said: str, text: str) -> range:
        # cake names the layers of a model that also sees images as its file does.
        match = _RANGE.fullmatch(text.lower().replace("language_model.", ""))
        stem, first, last = (match[1], int(match[2]), int(match[3] or match[2])) if match else ("", 0, 0)
        if last < first:
            self.faults.append(f"{said}, which ends before it starts. Write {printable(stem)}{last}-{first}.")
        elif f"{stem}{first}" in self._numbers and f"{stem}{last}" in self._numbers:
            return range(self._numbers[f"{stem}{first}"], self._numbers[f"{stem}{last}"] + 1)
        elif self._names is not None:
            self.faults.append(f"{said}, but the model's layers are {ranges_of(self._names)}.")
        return range(0)


def _text(node: yaml.Node | None) -> str | None:
    """Empty for a null or for nothing, and None for a list or a mapping."""
    if node is None or (isinstance(node, yaml.ScalarNode) and node.tag.endswith(":null")):
        return ""
    return node.value.strip() if isinstance(node, yaml.ScalarNode) else None


def _meet(one: Role, other: Role) -> bool:
    return one == other or "both" in (one, other)


def _clashes(entries: Topology, names: Sequence[str]) -> Iterator[str]:
    for name, count in Counter(entry.name.casefold() for entry in entries).items():
        if count > 1:
            yield f"{count} workers are named {printable(name)}. Give each a name of its own."
    for index, entry in enumerate(entries):
        for other in entries[:index]:
            if _meet(entry.role, other.role) and (shared := entry.layers & other.layers):
                layers = ranges_of([names[layer] for layer in sorted(shared)])
                yield f"{printable(other.name)} and {printable(entry.name)} both list {layers}. Give each layer to one."
                break
