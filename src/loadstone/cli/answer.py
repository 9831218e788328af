"""Streams one answer to stdout, then says on stderr how it ended and how fast it came."""

import contextlib
import os
import time

from loadstone.cli.console import STDOUT, note, write_out
from loadstone.engine.engine import Engine
from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Prompt
from loadstone.engine.waiting import outputs_of
from loadstone.errors import GenerationError
from loadstone.sampling.params import SamplingParams


class Answer:
    def __init__(self, engine: Engine, prompt: Prompt, params: SamplingParams) -> None:
        self.text = ""
        """What has been shown, also after Ctrl-C."""
        self._engine, self._request = engine, engine.requests.request(prompt, params)
        self._tokens = 0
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
        self.text += news.text
        write_out(news.text)

    def _report(self) -> None:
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
