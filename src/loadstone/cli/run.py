"""`loadstone run`: decides where the prompt comes from, and whether there is one answer or a chat."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.cli.answer import Answer
from loadstone.cli.cluster_flags import KEY_VARIABLES
from loadstone.cli.command import Command, Flag, Operand
from loadstone.cli.console import STDIN, loading_progress, note, show_brief_log
from loadstone.cli.conversation import Conversation, PlainContinuation, Prompter
from loadstone.cli.engine_flags import ENGINE_SECTIONS, MODEL, engine_settings
from loadstone.cli.flags import parse
from loadstone.cli.sampling_flags import SAMPLING_FLAGS, sampling_params
from loadstone.cli.text_input import MAX_TEXT_MIB, clean_text, read_stdin, stdin_ready
from loadstone.engine.engine import Engine
from loadstone.engine.loading import load_engine
from loadstone.errors import RequestError, SettingsError
from loadstone.text import uses_plain_transcript

# A pipe that cron or a parent process left open looks just like one from a slow command.
_STDIN_PATIENCE_SECONDS = 2

RUN = Command(
    name="run",
    description=(
        "Streams one answer to PROMPT, to piped text, or to both. With neither, holds a chat.\n"
        "Only the answer goes to stdout."
    ),
    operands=[MODEL, Operand("prompt", "what to ask; it follows any piped text", required=False)],
    sections={
        "prompt": [
            Flag("--system", "TEXT", "the system prompt"),
            Flag("--raw", None, "continue the text as it is, with no chat template"),
            Flag(
                "--stdin",
                None,
                "always wait for stdin, or never read it (default: with a PROMPT, read a pipe that starts to deliver "
                f"within {_STDIN_PATIENCE_SECONDS} seconds)",
            ),
        ],
        "sampling (default: the model's own; if it names no temperature, 0.7 with min-p 0.05)": SAMPLING_FLAGS,
        **ENGINE_SECTIONS,
    },
    examples=[
        "loadstone run HuggingFaceTB/SmolLM2-360M-Instruct",
        'loadstone run ./model.gguf "Why is the sky blue?" --temperature 0',
        'git diff | loadstone run ./model.gguf "Describe this change."',
    ],
    variables=KEY_VARIABLES,
)


def main(words: Sequence[str]) -> None:
    patience_ends = time.monotonic() + _STDIN_PATIENCE_SECONDS
    given = parse(RUN, words)
    settings = engine_settings(given)
    # Whatever can be refused without the model is refused before a download.
    sampling_params(given, {})
    if given.get("raw") and (clashes := sorted(given.keys() & {"system", "chat_template"})):
        raise SettingsError(f"--raw uses no chat template, so --{clashes[0].replace('_', '-')} cannot apply. Drop one.")
    system = clean_text(given["system"], "--system") if "system" in given else None
    argument = clean_text(given.get("prompt", ""), "PROMPT")

    on_terminal = os.isatty(STDIN)
    chatting = on_terminal and not ("prompt" in given or given.get("stdin"))
    reads_stdin = sys.stdin is not None and given.get("stdin", not on_terminal)
    stdin_in_doubt = reads_stdin and "stdin" not in given and argument.strip() and not stdin_ready()
    text = _joined(read_stdin() if reads_stdin and not stdin_in_doubt else "", argument)
    if not (chatting or text.strip()):
        raise RequestError(
            f"The prompt is empty. Give a PROMPT, pipe in up to {MAX_TEXT_MIB} MiB of text, "
            "or start from a terminal with neither for a chat."
        )

    show_brief_log()
    with loading_progress() as progress:
        engine = load_engine(settings, progress)
    params = sampling_params(given, engine.sampling_defaults)
    prompter = _prompter(engine, given, system, params.max_tokens, chatting)
    if chatting:
        from loadstone.cli.chat import hold_chat  # Importing readline changes the terminal.

        hold_chat(engine, prompter, params)
        return
    if stdin_in_doubt:
        text = _joined(_late_stdin(patience_ends), argument)
    Answer(engine, prompter.prompt_for(text), params).stream()


def _joined(piped: str, argument: str) -> str:
    return "\n\n".join(filter(None, [piped, argument]))


def _late_stdin(patience_ends: float) -> str:
    if stdin_ready(patience_ends - time.monotonic()):
        return read_stdin()
    note("Nothing came on stdin, so only PROMPT is used. Pass --stdin to wait for it, or --no-stdin not to look.")
    return ""


def _prompter(
    engine: Engine, given: Mapping[str, Any], system: str | None, max_tokens: int | None, chatting: bool
) -> Prompter:
    wants_chat = system is not None or "raw" in given or not uses_plain_transcript(engine.tokenizer)
    # An encoder-decoder model takes each text as a task of its own.
    if not given.get("raw") and (wants_chat or (chatting and not engine.requests.encoder_decoder)):
        return Conversation(engine.requests, engine.max_model_len, system, max_tokens)
    if not (given.get("raw") or engine.requests.encoder_decoder):
        note("This model has no chat template, so it continues the text as with --raw. --no-raw asks in a transcript.")
    return PlainContinuation(engine.requests)
