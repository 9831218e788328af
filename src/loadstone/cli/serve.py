"""`loadstone serve`."""

from collections.abc import Sequence

from loadstone.cli.programs.vllm import SERVE
from loadstone.cli.starting import start


def main(words: Sequence[str]) -> None:
    start(SERVE, words)
