"""Streams one answer to stdout, then says on stderr how it ended and how fast it came."""

import contextlib
import os
import time
from dataclasses import replace

from loadstone.cli.console import STDOUT, note, write_out
from loadstone.engine.engine import Engine
from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Prompt
from loadstone.engine.waiting import outputs_of
from loadstone.errors import GenerationError
from loadstone.sampling.params import SamplingParams
from loadstone.text.answer import AnswerParser
from loadstone.text.harmony.reading import HarmonyParser
from loadstone.text.parsing import Parser
from loadstone.text.parts import Said, Thought


class Answer:
    def __init__(self, engine: Engine, prompt: Prompt, params: SamplingParams) -> None:
        self.text = ""
        """What has been shown, also after Ctrl-C."""
        self._engine, self._request = engine, engine.requests.request(prompt, params)
        # Control tokens are not shown, so the reasoning between them would pass for the answer.
        self._parser: Parser = AnswerParser(prompt.reasoning if prompt.markers else None, None, prompt.markers)
        if prompt.channels:
            self._request = replace(self._request, signs=prompt.channels.signs)
            self._parser = HarmonyParser(prompt.channels, None)
        self._tokens = 0
        self._thought: str | None = None
        """The line of reasoning that is being written."""
        self._latest: RequestOutput | None = None

    def stream(self) -> None:
        try:
            with contextlib.closing(outputs_of(self._engine, [self._request], stream=True)) as outputs:
                for output in outputs:
                    self._show(output)
        except (KeyboardInterrupt, GenerationError):
            if self.text or os.isatty(STDOUT):
                write_out("\n")
            self._report()
            raise
        write_out("\n")
        self._report()

    def _show(self, output: RequestOutput) -> None:
        (news,) = output.outputs
        self._tokens += len(news.token_ids)
        self._latest = output
        for part in self._parser.push(news.text, last=news.finished()):
            if isinstance(part, Thought):
                *lines, self._thought = ((self._thought or "") + part.text).split("\n")
                for line in lines:
                    note(line)
            elif isinstance(part, Said):
                self._end_thought()
                self.text += part.text
                write_out(part.text)

    def _end_thought(self) -> None:
        if self._thought is not None:
            note(f"{self._thought}\n")
            self._thought = None

    def _report(self) -> None:
        self._end_thought()
        if self._latest is None:
            return
        if self._latest.outputs[0].finish_reason == "length":
            if self._tokens == self._request.params.max_tokens:
                note(f"The answer was cut at {_tokens(self._tokens)}. A larger --max-tokens lets it go on.")
            else:
                note(f"The answer was cut, as the context of {self._engine.max_model_len} tokens is full.")
        note(_speeds(self._latest, self._tokens))


def _speeds(latest: RequestOutput, answer_tokens: int) -> str:
    times, prompt_tokens, cached = latest.metrics, len(latest.prompt_token_ids), latest.num_cached_tokens
    assert times.first_token_time is not None
    reading = _rate(prompt_tokens - cached, times.first_token_time - times.arrival_time)
    # The first token comes out of the prompt's last step.
    writing = _rate(answer_tokens - 1, (times.finished_time or time.time()) - times.first_token_time)
    reused = f" ({cached} cached)" if cached else ""
    return f"[prompt: {_tokens(prompt_tokens)}{reused}{reading} | answer: {_tokens(answer_tokens)}{writing}]"


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if tokens and seconds > 0 else ""
