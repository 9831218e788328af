import json
import time

import pytest

from tests.server.continuations import STORY, completion
from tests.server.harness import CONTEXT, scripted


def test_the_reply_has_the_text_and_when_everything_happened(served):
    clock, began = [time.perf_counter()], time.time()
    reply = served.whole("/generate", prompt=STORY, temperature=0, max_tokens=8, n=1, best_of=1, use_beam_search=False)
    assert reply["text"] == STORY + completion(served)["text"]
    clock += [*reply["timestamps"], time.perf_counter()]
    assert len(clock) == 10 and clock == sorted(set(clock))
    events = {each["event_type"]: each["timestamp"] for each in reply["lifetime_events"]}
    stages = [f"{stage}_{edge}" for stage in ("context", "migration", "decoding") for edge in ("begin", "end")]
    assert list(events) == ["issued", *stages]
    times = [began, *events.values(), time.time()]
    assert times == sorted(times) and events["context_begin"] < events["context_end"] < events["decoding_end"]


def test_sampling_fields_are_honoured(served):
    fields = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "frequency_penalty": 1, "seed": 3, "ignore_eos": True}
    reply = served.whole("/generate", prompt=STORY, **fields)
    assert reply["text"] == STORY + completion(served, max_tokens=16, **fields)["text"]


def test_a_stream_is_objects_that_each_hold_all_text_so_far(served):
    with scripted(served, "ab.c"):
        text = served.post("/generate", prompt=STORY, stream=True, stop=".").text
    assert json.loads(f"[{text.replace('}{', '},{')}]") == [{"text": "a"}, {"text": "ab"}, {"text": "ab."}]


@pytest.mark.parametrize("fields", [{"n": 2}, {"best_of": 2}, {"use_beam_search": True}, {"max_tokens": CONTEXT}])
def test_refusals(served, fields):
    reply = served.post("/generate", prompt=STORY, **fields)
    assert reply.status_code == 400 and reply.json()["error"]["param"] in fields


def test_a_body_of_neither_protocol_gets_tgis_error(served):
    reply = served.post("/generate", text=STORY)
    assert reply.status_code == 422 and "inputs is missing" in reply.json()["error"]
