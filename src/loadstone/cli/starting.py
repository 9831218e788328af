"""Carries out a program's line: a server, or for cake one answer or a worker."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Sequence

from loadstone.cli.answer import Answer
from loadstone.cli.console import loading_progress, note, show_brief_log, show_log
from loadstone.cli.conversation import Conversation
from loadstone.cli.launch import Launch, Program, WorkerLaunch, translate
from loadstone.cli.spare_cache import with_writable_cache
from loadstone.engine.loading import load_engine
from loadstone.sampling.params import SamplingParams

logger = logging.getLogger(__name__)


def start(program: Program, words: Sequence[str]) -> None:
    launch = translate(program, words, os.environ)
    if isinstance(launch, WorkerLaunch):
        _work(launch)
        return
    os.environ.update(launch.environment)
    if launch.prompt is None:
        show_log(dated=True)
    else:
        show_brief_log()
    for text in launch.notes:
        logger.warning("%s", text)
    with (with_writable_cache if program.spare_cache else contextlib.nullcontext)(launch.engine) as engine:
        launch = dataclasses.replace(launch, engine=engine)
        if launch.prompt is None:
            _serve(launch)
        else:
            _answer(launch, launch.prompt)


def _work(launch: WorkerLaunch) -> None:
    from loadstone.cli.worker import run  # Only a worker needs what finds and joins a cluster.

    for text in launch.notes:
        note(text)
    run(launch.worker)


def _serve(launch: Launch) -> None:
    from loadstone.server.running import serve  # FastAPI takes longer to import than a small model takes to load.

    serve(launch.engine, launch.server, loading_progress())


def _answer(launch: Launch, prompt: str) -> None:
    with loading_progress() as progress:
        engine = load_engine(launch.engine, progress)
    params = SamplingParams(**{**engine.sampling_defaults, **launch.server.request_defaults})
    chat = Conversation(engine.requests, engine.max_model_len, launch.server.system_prompt, params.max_tokens)
    Answer(engine, chat.prompt_for(prompt), params).stream()
