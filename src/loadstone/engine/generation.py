"""A request's answers as they grow: text, log-probabilities, and when to stop."""

import time
from collections.abc import Callable

from loadstone.engine.outputs import CompletionOutput, FinishReason, Logprob, Logprobs, RequestMetrics, RequestOutput
from loadstone.engine.requests import Request
from loadstone.engine.sequence import Sequence
from loadstone.errors import GenerationError
from loadstone.sampling.draw import Drawn, Rating
from loadstone.text import TextStream, Tokenizer, token_bytes

Listener = Callable[[RequestOutput | GenerationError], None]
"""Called in the engine's thread, so it must only hand the value on. Nothing follows an error or a finished output."""


class Generation:
    """Tells its listener of every token if `stream` is set, and otherwise only of the whole result."""

    def __init__(self, request: Request, tokenizer: Tokenizer, listener: Listener, stream: bool) -> None:
        self.request, self.listener = request, listener
        self._tokenizer, self._stream = tokenizer, stream
        self.sequences = [Sequence(request, choice) for choice in range(request.params.n)]
        self._choices = [_Choice(sequence, tokenizer) for sequence in self.sequences]
        self._unfinished = request.params.n
        self.metrics = RequestMetrics(arrival_time=time.time())
        self._prompt_logprobs: list[Logprobs | None] = [None]

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def add_prompt_score(self, scored: Drawn) -> None:
        self._prompt_logprobs.append(self._logprobs(scored.ratings or ()))

    def add_token(self, index: int, drawn: Drawn) -> bool:
        """Returns whether that answer is now complete. Raises GenerationError if its constraint cannot go on."""
        choice = self._choices[index]
        ended = choice.add(drawn.token_id, self._logprobs(drawn.ratings) if drawn.ratings else None)
        self._unfinished -= ended
        if self.metrics.first_token_time is None:
            times = (each.scheduled_time for each in self.sequences if each.scheduled_time is not None)
            self.metrics.first_scheduled_time = min(times, default=None)
            self.metrics.first_token_time = time.time()
        if finished := not self._unfinished:
            self.metrics.finished_time = time.time()
        if self._stream:
            self._tell([choice.output(-1)])
        elif finished:
            self._tell([choice.output(0) for choice in self._choices])
        return ended

    def _tell(self, outputs: list[CompletionOutput]) -> None:
        prompt = self.request.prompt
        scored = self.request.params.prompt_logprobs is not None and len(self._prompt_logprobs) == len(prompt.token_ids)
        output = RequestOutput(
            request_id=self.request.id,
            prompt=prompt.text,
            prompt_token_ids=prompt.token_ids,
            prompt_logprobs=self._prompt_logprobs if scored else None,
            outputs=outputs,
            finished=self.finished,
            metrics=RequestMetrics(**vars(self.metrics)),
            num_cached_tokens=self.sequences[0].cached_prompt_tokens or 0,
        )
        self.listener(output)

    def _logprobs(self, ratings: tuple[Rating, ...]) -> Logprobs:
        def decoded(token_id: int) -> str | None:
            wanted = self.request.params.detokenize
            return token_bytes(self._tokenizer, token_id).decode(errors="replace") if wanted else None

        return {each.token_id: Logprob(each.logprob, each.rank, decoded(each.token_id)) for each in ratings}


class _Choice:
    def __init__(self, sequence: Sequence, tokenizer: Tokenizer) -> None:
        request, params, guide = sequence.request, sequence.request.params, sequence.guide
        self._request, self._guide = request, guide
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._token_ids: list[int] = []
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] = []
        self._index = sequence.choice
        self._cumulative_logprob: float | None = None
        self._finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self._text = TextStream(
            tokenizer,
            () if request.encoder_decoder else request.prompt.token_ids,
            stop=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens,
            strips_space=guide.drops_space if guide else request.prompt.ends_in_label,
            end_text=request.end_text,
            shown_ids=request.shown_ids,
            signs=request.signs,
            verbatim=guide is not None,
        )

    def add(self, token_id: int, logprobs: Logprobs | None) -> bool:
        """Returns whether it was the last."""
        request, params = self._request, self._request.sampler.params
        self._token_ids.append(token_id)
        if logprobs:
            self._logprobs.append(logprobs)
            self._cumulative_logprob = (self._cumulative_logprob or 0.0) + logprobs[token_id].logprob

        ends, may_stop, completes = token_id in request.end_ids or token_id in self._stop_ids, True, False
        if self._guide:
            ends, may_stop, completes = self._guide.advance(token_id, request.shows(token_id))
        text = ""
        if (params.detokenize or request.end_text) and (params.include_stop_str_in_output or not ends):
            text = self._text.push(token_id, may_stop=may_stop and len(self._token_ids) > params.min_tokens)
        is_last = len(self._token_ids) == request.max_tokens
        if ends or completes or is_last:
            text += self._text.finish()
        if (stop := self._text.stopped_by) is not None:
            self._finish_reason, self._stop_reason = "stop", None if stop == request.end_text else stop
        elif ends:
            self._finish_reason, self._stop_reason = "stop", None if token_id in request.end_ids else token_id
        elif completes:
            self._finish_reason = "stop"
        elif is_last:
            self._finish_reason = "length"
        self._texts.append(text if params.detokenize else "")
        return self._finish_reason is not None

    def output(self, first: int) -> CompletionOutput:
        """Of the tokens from that one on."""
        return CompletionOutput(
            index=self._index,
            text="".join(self._texts[first:]),
            token_ids=self._token_ids[first:],
            cumulative_logprob=self._cumulative_logprob,
            logprobs=self._logprobs[first:] or None,
            finish_reason=self._finish_reason,
            stop_reason=self._stop_reason,
        )
