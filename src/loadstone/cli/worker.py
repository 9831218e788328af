"""`loadstone worker`."""

import os
import signal
import sys
from collections.abc import Sequence

from loadstone.cli.cluster_flags import KEY_VARIABLES
from loadstone.cli.command import Command, Flag
from loadstone.cli.console import show_log
from loadstone.cli.flags import read_line
from loadstone.cli.values import whole_number
from loadstone.cluster.home.settings import EVERY_ADDRESS, SERVER_PORT, WORKER_PORT, WorkerSettings
from loadstone.cluster.ray.keeper import require_extra
from loadstone.errors import SettingsError

WORKER = Command(
    name="worker",
    description=(
        "Lends this machine to a server that has the same key, until Ctrl-C.\n"
        "Either may start first. When the server goes, the worker waits for it again."
    ),
    operands=[],
    sections={
        "worker": [
            Flag(
                "--cluster-key", "KEY", "the cluster's secret (default: $LOADSTONE_CLUSTER_KEY)", to="key", secret=True
            ),
            Flag("--join", "HOST[:PORT]", f"the server, at port {SERVER_PORT} unless given (default: found by mDNS)"),
            Flag("--name", "NAME", "for logs and topology files (default: the machine's name)"),
            Flag("--model", "MODEL", "this machine's own copy of the model (default: the server sends what is needed)"),
            Flag("--threads", "N", "how many cores to lend (default: all)", whole_number),
            Flag("--device", "DEVICE", "what to lend: cpu, cuda:N or mps (default: every GPU that works, and the CPU)"),
            Flag("--address", "HOST[:PORT]", f"where a server can invite it (default: {EVERY_ADDRESS}:{WORKER_PORT})"),
        ]
    },
    examples=[
        "loadstone worker --cluster-key KEY",
        "LOADSTONE_CLUSTER_KEY=KEY loadstone worker --join 192.168.1.2 --name attic",
    ],
    variables=KEY_VARIABLES,
)


def main(words: Sequence[str]) -> None:
    line = read_line(WORKER, words, os.environ)
    try:
        settings = WorkerSettings(**line.given)
    except SettingsError as error:
        line.reject(str(error))
    line.require_no_faults()
    run(settings)


def run(settings: WorkerSettings) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    show_log(dated=True)
    require_extra()
    from loadstone.cluster.home.worker import work  # Brings zeroconf.

    work(settings)
