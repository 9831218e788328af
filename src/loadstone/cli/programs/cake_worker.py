"""Which of cake's lines start a worker, and with what."""

from loadstone.cli.command import Flag
from loadstone.cli.line import Line
from loadstone.cli.values import choice
from loadstone.cluster.home.settings import WorkerSettings
from loadstone.errors import SettingsError

_SETTINGS = {"cluster_key": "key", **{name: name for name in ("name", "address", "model", "threads", "join", "device")}}


WORKER_FLAGS = [
    Flag("--mode", "master|worker", "a worker runs layers for a master", choice(master="master", worker="worker")),
    Flag("--name", "NAME", "a worker's name, as the topology has it"),
    Flag("--address", "HOST:PORT", "where a worker listens"),
    Flag("--join", "HOST[:PORT]", "a worker's master, if it cannot be found by mDNS"),
]


def _is_worker(line: Line) -> bool:
    given = line.given
    if "mode" in given:
        return bool(given["mode"] == "worker")
    if given.keys() & {"api", "prompt"}:
        return False
    # Only MODEL makes `cake run` a master, and --model is a worker's copy. Its manual also names workers after MODEL.
    has_operand = "model" in given and not line.source("model")
    return given.keys() >= {"name", "topology"} if has_operand else "cluster_key" in given


def worker_settings(line: Line, usual_address: str | None = None) -> WorkerSettings | None:
    """None if the line is a master's."""
    if not _is_worker(line):
        return None
    for key in line.origins:
        if key in line.given and key not in ("mode", *_SETTINGS):
            line.without_effect(line.source(key), "a worker runs what its master gives it")
    values = {name: line.given[key] for key, name in _SETTINGS.items() if key in line.given}
    try:
        return WorkerSettings(**{"address": usual_address, **values})
    except SettingsError as error:
        line.reject(str(error))
        return WorkerSettings()  # It never runs: the line has a fault.
