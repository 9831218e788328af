"""Mixed requests on every protocol, some cancelled and some malformed, against a server whose cache is too small.

Every valid answer must equal the one that the same request gets alone, no page may stay held, and memory must be flat.
"""

import argparse
import json
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.servers import loadstone_server

Json = dict[str, Any]
Call = tuple[str, Json]

_WORDS = "the a sea village old new river stone light small why is blue sky tell me about king night road".split()  # noqa: SIM905
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}, "n": {"enum": [1, 2]}}, "required": ["ok", "n"]}
_TOOL = {"type": "function", "function": {"name": "note", "parameters": _SCHEMA}}
_SAMPLERS = [{}, {"top_k": 20}, {"top_p": 0.9}, {"dry_multiplier": 0.8}, {"typical_p": 0.9}, {"xtc_probability": 0.5}]
_SAMPLERS += [{"mirostat_mode": 2, "mirostat_tau": 5, "mirostat_eta": 0.1}, {"repetition_penalty": 1.2}]
# What differs from one reply to the next, however right both are.
_INCIDENTAL = {"id", "created", "created_at", "completed_at", "timestamps", "lifetime_events", "usage", "item_id"}


@dataclass
class Outcome:
    valid: int = 0
    cancelled: int = 0
    malformed: int = 0
    faults: list[str] = field(default_factory=list)
    preemptions: float = 0
    cache_held: float = 0
    resident_mb: list[int] = field(default_factory=list)
    """After each tenth of the requests."""


def valid_call(rng: random.Random, model: str) -> Call:
    opening = random.Random(rng.randrange(4)).choices(_WORDS, k=rng.choice([0, 12]))  # Some share a cached prefix.
    text, length, seed = (
        " ".join(opening + rng.choices(_WORDS, k=rng.randint(1, 16))),
        rng.randint(4, 48),
        rng.randrange(99),
    )
    messages, stream = [{"role": "user", "content": text}], {"stream": rng.random() < 0.5}
    drawn = {"max_tokens": length, "seed": seed, **rng.choice(_SAMPLERS), **stream}
    chat = {"messages": messages, **drawn}
    calls: list[Call] = [
        ("/v1/chat/completions", {**chat, "logprobs": True, "top_logprobs": 2}),
        ("/v1/chat/completions", {**chat, "n": 3, "stream": False}),
        ("/v1/chat/completions", {**chat, "structured_outputs": {"json": _SCHEMA}}),
        ("/v1/chat/completions", {**chat, "tools": [_TOOL], "tool_choice": "required"}),
        ("/v1/completions", {"prompt": text, "stop": ["ing"], "logprobs": 1, **drawn}),
        ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 1, **drawn}),
        ("/v1/responses", {"input": text, "temperature": 0, "max_output_tokens": length, "store": False}),
        ("/v1/messages", {"model": model, "messages": messages, "temperature": 0, "max_tokens": length, **stream}),
        (
            "/generate_stream",
            {"inputs": text, "parameters": {"max_new_tokens": length, "do_sample": True, "seed": seed}},
        ),
        ("/generate", {"prompt": text, "temperature": 0, "max_tokens": length}),
        ("/api/v1/generate", {"prompt": text, "max_length": length, "max_context_length": 256, "sampler_seed": seed}),
    ]
    return rng.choice(calls)


def malformed(rng: random.Random, body: Json) -> str:
    whole = json.dumps(body)
    text_key = next(key for key in ("messages", "prompt", "input", "inputs") if key in body)
    return rng.choice(
        [
            whole[: rng.randrange(len(whole))],
            json.dumps({**body, text_key: 7}),
            json.dumps({key: value for key, value in body.items() if key != text_key}),
            whole[:-1] + ', "deep": ' + "[" * 100 + "]" * 100 + "}",
        ]
    )


def essence(reply: httpx.Response) -> list[Any]:
    lines = [line.removeprefix("data:").strip() for line in reply.text.split("\n")]
    values = [json.loads(line, object_hook=_without_incidentals) for line in lines if line.startswith("{")]
    return [reply.status_code, *(value for value in values if value.get("type") != "ping")]


def _without_incidentals(value: Json) -> Json:
    incidental = _INCIDENTAL - {"id"} if isinstance(value.get("id"), int) else _INCIDENTAL  # A token's id counts.
    return {key: item for key, item in value.items() if key not in incidental}


def soak(url: str, requests: int, distinct: int, clients: int, tell: Callable[[str], None] = print) -> Outcome:
    rng, outcome = random.Random(0), Outcome()
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as web, ThreadPoolExecutor(clients) as pool:

        def metric(name: str) -> float:
            families = text_string_to_metric_families(web.get("/metrics").text)
            return next(sample.value for family in families for sample in family.samples if sample.name == name)

        def send(job: tuple[str, int, int]) -> None:
            kind, index, seed = job
            (route, body), own = calls[index], random.Random(seed)
            if kind == "valid":
                outcome.valid += 1
                if (together := essence(web.post(route, json=body))) != alone[index]:
                    outcome.faults.append(f"{route} {body}: alone {alone[index]}, together {together}")
            elif kind == "malformed":
                outcome.malformed += 1
                if (reply := web.post(route, content=malformed(own, body))).status_code not in (400, 422):
                    outcome.faults.append(f"{route}, malformed: {reply.status_code} {reply.text}")
            else:
                outcome.cancelled += 1
                _leave(web, body.get("prompt", "Hi"), own)

        model = web.get("/v1/models").json()["data"][0]["id"]
        calls = [valid_call(rng, model) for _ in range(distinct)]
        alone = [essence(web.post(route, json=body)) for route, body in calls]
        outcome.faults += [f"{call}, alone: {got}" for call, got in zip(calls, alone, strict=True) if got[0] != 200]
        kinds = rng.sample(
            ["valid", "cancelled", "malformed"], requests, counts=[requests * n // 10 for n in (8, 1, 1)]
        )
        jobs = [(kind, rng.randrange(distinct), rng.getrandbits(32)) for kind in kinds]
        for done, _ in enumerate(pool.map(send, jobs), 1):
            if done % (requests // 10) == 0:
                outcome.resident_mb.append(round(metric("process_resident_memory_bytes") / 1e6))
                tell(f"{done} requests, {outcome.resident_mb[-1]} MB")
        deadline = monotonic() + 60
        while metric("vllm:num_requests_running") + metric("vllm:num_requests_waiting") and monotonic() < deadline:
            sleep(0.05)
        outcome.preemptions, outcome.cache_held = (
            metric("vllm:num_preemptions_total"),
            metric("vllm:kv_cache_usage_perc"),
        )
    return outcome


def _leave(web: httpx.Client, prompt: str, rng: random.Random) -> None:
    """Hang up while waiting in the queue, or after some tokens."""
    body = {"prompt": prompt, "max_tokens": 100, "ignore_eos": True, "n": rng.randint(1, 2), "stream": True}
    with web.stream("POST", "/v1/completions", json=body) as reply:
        for _ in zip(range(rng.choice([0, 1, 20])), reply.iter_lines(), strict=False):
            pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000, help="a multiple of ten")
    parser.add_argument("--distinct", type=int, default=200, help="how many different valid requests there are")
    parser.add_argument("--cache", default="24M", help="for --kv-cache-memory-bytes")
    args = parser.parse_args()
    with loadstone_server(args.model, "--max-model-len", "512", "--kv-cache-memory-bytes", args.cache) as url:
        outcome = soak(url, args.requests, args.distinct, clients=32)
    print(*outcome.faults, sep="\n")
    print({**vars(outcome), "faults": len(outcome.faults)})
    raise SystemExit(bool(outcome.faults or outcome.cache_held or not outcome.preemptions))


if __name__ == "__main__":
    main()
