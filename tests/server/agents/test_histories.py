"""How histories are laid out, shortened and stored, and that no request's shape can crash a translation."""

import copy
import json
import random

import pytest

from loadstone.server.failures import Failure
from loadstone.server.openai.responses.store import Store
from loadstone.server.openai.responses.truncation import shortened
from tests import tiny
from tests.checkpoint.adapters import save_adapter
from tests.server.agents import test_messages as theirs
from tests.server.agents import test_responses as ours
from tests.server.agents.talk import HELLO, MESSAGES, PATH, RESPONSES, message, response, turn
from tests.server.harness import CHAT, NAME, serving

ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate') }}"
    "{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
SYSTEM_FIRST = (
    "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (ALTERNATING, [("user", "A\n\nB\n\nC"), ("assistant", "D"), ("user", "E\n\nF")]),
        (SYSTEM_FIRST, [("system", "A\n\nB"), ("user", "C"), ("assistant", "D"), ("user", "E\n\nF")]),
    ],
)
def test_system_messages_stay_in_place_in_any_template(tiny_folder, template, expected):
    roles = ["system", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "BCDEF", strict=True)]
    with serving(tiny_folder, {"any_model_name": True}, chat_template=template) as served:
        prompts, submit = [], served.engine.submit
        served.engine.submit = lambda asked, *rest: prompts.append(asked[0].prompt.text) or submit(asked, *rest)
        first = message(served, model="claude-x", system="A", messages=messages, max_tokens=1)
        second = response(served, model="gpt-x", instructions="A", input=messages, max_output_tokens=1)
    assert prompts == ["".join(turn(*each) for each in expected)] * 2
    assert first.model == second.model == NAME


def test_an_adapter_is_chosen_by_name(tiny_folder, tmp_path):
    save_adapter(tiny.network("qwen2"), tmp_path, tiny_folder)
    with serving(tiny_folder, lora_modules={"tuned": tmp_path}) as served:
        asked = {"max_tokens": 8, "temperature": 0}
        base, tuned = (served.whole(CHAT, model=name, messages=HELLO, **asked) for name in (NAME, "tuned"))
        first, second = message(served, model="tuned", **asked), response(served, model="tuned", **asked)
    assert first.model == second.model == "tuned" and tuned["choices"] != base["choices"]
    assert first.content[0].text == second.output_text == tuned["choices"][0]["message"]["content"]


def test_the_store_drops_what_was_used_longest_ago():
    store = Store(capacity=350)
    for name in "abc":
        store.keep({"id": name}, "h" * 100)
    store.response("a", "id")
    store.keep({"id": "d"}, "h" * 100)
    store.keep({"id": "huge"}, "h" * 400)
    store.delete("c")
    store.keep({"id": "e"}, "h" * 100)
    assert [json.loads(store.response(name, "id"))["id"] for name in "ade"] == list("ade")
    for name in ("b", "c", "huge"):
        with pytest.raises(Failure, match="not found"):
            store.response(name, "id")


def test_shortening_keeps_the_task_and_whole_rounds():
    rng = random.Random(0)
    for _ in range(300):
        roles = ["system"] * rng.randrange(2) + ["user"]
        for _ in range(rng.randrange(8)):
            roles += rng.choice([["user"], ["assistant"], ["assistant", "tool"], ["assistant", "tool", "tool"]])
        messages, most = [{"role": role, "at": at} for at, role in enumerate(roles)], rng.randrange(1, 20)
        kept = [each["at"] for each in shortened(messages, lambda some, most=most: len(some) <= most)]
        task = max(at for at, role in enumerate(roles) if role == "user")
        assert kept == sorted(set(kept)) and {task, len(roles) - 1} <= set(kept) and (0 in kept or roles[0] == "user")
        assert all(at - 1 in kept for at in kept if roles[at] == "tool")
        assert len(kept) == len(roles) if len(roles) <= most else len(kept) <= max(most, 5)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


THOUGHT = {"type": "thinking", "thinking": "", "signature": "loadstone:SG0="}
BODIES = {
    MESSAGES: {
        "system": [theirs.text("S")],
        "messages": [*HELLO, {"role": "assistant", "content": [THOUGHT]}, theirs.USE, theirs.user(theirs.result("x"))],
        "tools": [theirs.READ, theirs.SEARCH],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "context_management": {"edits": [{"keep": "all"}]},
        "stop_sequences": ["z"],
    },
    RESPONSES: {
        "input": [*HELLO, {"type": "reasoning", "encrypted_content": "loadstone:SG0="}, ours.CALL, ours.output("x")],
        "tools": [ours.FILES, ours.PATCH, {"type": "web_search"}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "patch"}]},
        "text": {"format": {"type": "json_schema", "schema": PATH}},
        "metadata": {"k": "v"},
        "truncation": "auto",
    },
}
ODD = [None, True, -1, 1e300, "", "\ud800", "loadstone:\xe9", "loadstone:/w==", [], [[]], [{}], {}, {"type": []}]


@pytest.mark.parametrize("route", BODIES)
def test_a_request_with_one_odd_value_is_answered_or_refused(served, route):
    rng, statuses = random.Random(0), set()
    for _ in range(50):
        body = copy.deepcopy(BODIES[route])
        parent, key = rng.choice(list(places(body)))
        parent[key] = rng.choice(ODD)
        content = json.dumps({**body, "max_tokens": 1})
        statuses.add(status := served.web.post(route, content=content).status_code)
        assert status < 500, content
    assert statuses == {200, 400}


def test_an_empty_message_of_the_users_does_not_continue_the_last_answer(served, prompts):
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": []}]
    message(served, messages=messages, max_tokens=1)
    assert turn("assistant", "Hi") + turn("user", "") in prompts[0]
