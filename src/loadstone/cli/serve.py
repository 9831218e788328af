"""`loadstone serve`."""

import logging
from collections.abc import Sequence

from loadstone.cli.console import loading_progress, show_log
from loadstone.cli.engine_flags import ENGINE_SECTIONS, MODEL, engine_settings
from loadstone.cli.flags import Command, Flag, given_among, parse
from loadstone.cli.values import whole_number
from loadstone.server.settings import ServerSettings

_HOST, _PORT = "127.0.0.1", 8000

SERVE = Command(
    name="serve",
    description="Answers over HTTP, with OpenAI's routes.",
    operands=[MODEL],
    sections={
        "server": [
            Flag("--host", "ADDRESS", f"where to listen (default: {_HOST}, which only this machine can reach)"),
            Flag("--port", "N", f"0 picks a free one (default: {_PORT})", whole_number),
            Flag("--served-model-name", "NAME", "what clients call the model (default: MODEL)", many=True),
        ],
        **ENGINE_SECTIONS,
    },
    examples=["loadstone serve ./model.gguf --port 8080 --served-model-name qwen"],
)


def main(words: Sequence[str]) -> None:
    given = parse(SERVE, words)
    settings = engine_settings(given)
    show_log(logging.INFO, "%(asctime)s %(levelname)s %(message)s")

    from loadstone.server.running import serve  # FastAPI takes longer to import than a small model takes to load.

    serve(settings, ServerSettings(**given_among(SERVE.sections["server"], given)), loading_progress())
