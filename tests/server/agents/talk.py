"""A chat template with tools and reasoning, and strict readers of both vendors' replies."""

import json

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

CONTEXT = 1024
PAGE = 32
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{% for t in tools %}{{ t.function | tojson }}\n{% endfor %}<|im_end|>\n"
    "{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    '{% for c in m.tool_calls %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{% if reasoning_effort %}[{{ reasoning_effort }}]{% endif %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
PATH = {"type": "object", "properties": {"path": {"enum": ["a", "b"]}}, "required": ["path"]}
PATH["additionalProperties"] = False
HELLO = [{"role": "user", "content": "Hello there"}]

_MESSAGE_EVENT, _RESPONSE_EVENT = TypeAdapter(RawMessageStreamEvent), TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def named_events(text):
    *blocks, rest = text.split("\n\n")
    assert rest == ""
    events = [json.loads(block.split("\n")[1].removeprefix("data: ")) for block in blocks]
    assert [block.split("\n")[0] for block in blocks] == [f"event: {event['type']}" for event in events]
    return events


def message(served, **body):
    reply = served.whole(MESSAGES, **{"max_tokens": 500, "messages": HELLO, **body})
    return Message.model_validate(reply, strict=True)


def message_events(text):
    events = [event for event in named_events(text) if event["type"] != "ping"]
    return [_MESSAGE_EVENT.validate_python(event, strict=True) for event in events]


def message_refusal(served, status=400, route=MESSAGES, **body):
    reply = served.post(route, **{"max_tokens": 5, "messages": HELLO, **body})
    assert reply.status_code == status, reply.text
    return ErrorResponse.model_validate(reply.json(), strict=True).error


def response(served, **body):
    return Response.model_validate(served.whole(RESPONSES, **{"input": "Hello there", **body}), strict=True)


def response_events(text):
    events = [_RESPONSE_EVENT.validate_python(event, strict=True) for event in named_events(text)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def streamed_response(served, **body):
    return response_events(served.post(RESPONSES, stream=True, **{"input": "Hello there", **body}).text)


def without_ids(models):
    return [each.model_dump(exclude={"id", "call_id", "parsed_arguments"}, exclude_none=True) for each in models]
