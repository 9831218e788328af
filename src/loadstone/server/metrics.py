"""Prometheus metrics, under vLLM's names and with its buckets, so that its dashboards work."""

import time
from collections.abc import Sequence as Listing
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from loadstone.engine.batch import Batch
from loadstone.engine.engine import Engine
from loadstone.engine.generation import Generation
from loadstone.engine.outputs import RequestOutput
from loadstone.engine.sequence import Sequence

_WHOLE_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_NEXT_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_MOST_PLACES = 64


class Metrics:
    def __init__(self, engine: Engine, prefix: str, model_name: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._engine, self._preemptions_seen = engine, 0
        self._latest_token: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()
        lengths = [n for power in range(9) for lead in (1, 2, 5) if (n := lead * 10**power) <= engine.max_model_len]

        def new(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            return kind(
                f"{prefix}:{name}", meaning, ["model_name", "engine"], registry=self.registry, **options
            ).labels(model_name, "0")

        def histogram(name: str, meaning: str, buckets: Listing[float] = _WHOLE_REQUEST) -> Any:
            return new(Histogram, name, meaning, buckets=buckets)

        new(Gauge, "num_requests_running", "Answers in the batch.").set_function(lambda: engine.dispatcher.running)
        new(Gauge, "num_requests_waiting", "Answers waiting for a place.").set_function(lambda: engine.waiting)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):  # The second is its older name.
            new(Gauge, name, "The share of the cache that answers hold, from 0 to 1.").set_function(self._cache_share)
        self._prompt_tokens = new(Counter, "prompt_tokens", "Prompt tokens read, cached ones included.")
        self._queries = new(Counter, "prefix_cache_queries", "Prompt tokens looked for in the prefix cache.")
        self._hits = new(Counter, "prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._generated = new(Counter, "generation_tokens", "Tokens generated.")
        self._preemptions = new(Counter, "num_preemptions", "Times that an answer lost its place in a full cache.")
        labels = ["model_name", "engine", "finished_reason"]
        ended = Counter(f"{prefix}:request_success", "Answers ended, by reason.", labels, registry=self.registry)
        self._ended = {why: ended.labels(model_name, "0", why) for why in ("stop", "length", "abort", "error")}

        self._drafts = new(Counter, "spec_decode_num_drafts", "Times that an answer's next tokens were guessed.")
        self._guessed = new(Counter, "spec_decode_num_draft_tokens", "Tokens guessed.")
        self._kept = new(Counter, "spec_decode_num_accepted_tokens", "Tokens guessed right.")
        name, labels = f"{prefix}:spec_decode_num_accepted_tokens_per_pos", ["model_name", "engine", "position"]
        kept_at = Counter(name, "Tokens guessed right, by their place in the guess.", labels, registry=self.registry)
        places = min(engine.speculator.settings.num_speculative_tokens, _MOST_PLACES) if engine.speculator else 0
        self._kept_at = [kept_at.labels(model_name, "0", str(place)) for place in range(places)]

        self._step_tokens = histogram("iteration_tokens_total", "Tokens in a step.", _STEP_TOKENS)
        self._first = histogram("time_to_first_token_seconds", "Until the first token.", (*_FIRST_TOKEN, 640, 2560))
        self._gap = histogram("inter_token_latency_seconds", "Between two tokens.", _NEXT_TOKEN)
        self._pace = histogram("request_time_per_output_token_seconds", "An answer's mean time per token.", _NEXT_TOKEN)
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._inference = histogram("request_inference_time_seconds", "From the first step to the last token.")
        self._prefill = histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self._answer_length = histogram("request_generation_tokens", "Tokens in a request's answers.", lengths)
        self._longest = histogram("request_max_num_generation_tokens", "Tokens in its longest answer.", lengths)
        self._max_tokens = histogram("request_params_max_tokens", "A request's max_tokens.", lengths)
        self._choices = histogram("request_params_n", "A request's n.", (1, 2, 5, 10, 20))

    def after_step(self, batch: Batch, grown: list[tuple[Generation, Sequence]]) -> None:
        now, preemptions = time.time(), self._engine.preemptions
        self._step_tokens.observe(sum(len(piece.token_ids) for piece in batch.pieces) + batch.guessed)
        self._generated.inc(len(grown))
        self._preemptions.inc(preemptions - self._preemptions_seen)
        self._preemptions_seen = preemptions
        if batch.guesses:
            self._count_guesses(batch)
        for generation, sequence in grown:
            if (latest := self._latest_token.get(sequence)) is not None:
                self._gap.observe(max(0, now - latest))
            elif sequence.choice == 0:
                self._first.observe(max(0, now - generation.metrics.arrival_time))
                self._count_prompt(sequence)
            self._latest_token[sequence] = now
        for generation in {generation for generation, _ in grown if generation.finished}:
            self._count_finished(generation)

    def count_reasons(self, output: RequestOutput) -> int:
        """Returns how many answers this output ends."""
        reasons = [answer.finish_reason for answer in output.outputs if answer.finish_reason]
        for reason in reasons:
            self._ended[reason].inc()
        return len(reasons)

    def count_unfinished(self, answers: int, failed: bool) -> None:
        self._ended["error" if failed else "abort"].inc(answers)

    def _count_guesses(self, batch: Batch) -> None:
        self._drafts.inc(len(batch.guesses))
        self._guessed.inc(batch.guessed)
        self._kept.inc(batch.kept)
        for guess, _ in batch.guesses.values():
            for counter in self._kept_at[: guess.kept]:
                counter.inc()

    def _count_prompt(self, sequence: Sequence) -> None:
        length = len(sequence.request.prompt.token_ids)
        self._prompt_tokens.inc(length)
        if self._engine.settings.enable_prefix_caching:
            self._queries.inc(length)
            self._hits.inc(sequence.cached_prompt_tokens or 0)

    def _count_finished(self, generation: Generation) -> None:
        request = generation.request
        times, made = generation.metrics, [each.length - each.prompt_length for each in generation.sequences]
        arrived = times.arrival_time
        begun, first, last = (
            t or arrived for t in (times.first_scheduled_time, times.first_token_time, times.finished_time)
        )
        for histogram, value in (
            (self._whole, last - arrived),
            (self._queue, begun - arrived),
            (self._inference, last - begun),
            (self._prefill, first - begun),
            (self._decode, last - first),
            (self._prompt_length, len(request.prompt.token_ids)),
            (self._answer_length, sum(made)),
            (self._longest, max(made)),
            (self._max_tokens, request.max_tokens),
            (self._choices, request.params.n),
        ):
            histogram.observe(value)
        if max(made) > 1:
            self._pace.observe((last - first) / (max(made) - 1))

    def _cache_share(self) -> float:
        return max(1 - pool.free / pool.capacity for pool in self._engine.dispatcher.pools)
