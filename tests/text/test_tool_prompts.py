import re

import pytest

from loadstone.text import chat_call_format, encode_chat
from loadstone.text.calls.formats import FORMATS, HERMES
from tests.text.calling import BLUE, PAINT, RED, TEMPLATES, function, template
from tests.text.samples import CHATML, from_gguf, gguf_settings

TOOLS = [function("paint", PAINT)]
CALLS = [
    {"id": f"toolu_{index}", "function": {"name": "paint", "arguments": each}} for index, each in enumerate([RED, BLUE])
]
ROUND = [
    {"role": "user", "content": "Ask1"},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "toolu_1", "content": "Result2"},
    {"role": "tool", "tool_call_id": "toolu_0", "content": "Result1"},
]
UNKNOWN = template(
    "{% for c in m.tool_calls %}@{{ c.function.name }}/{{ c.function.arguments.values() | join }}{% endfor %}"
)


def prompt(tokenizer, messages, chat_template, parser="auto", tools=TOOLS):
    return encode_chat(tokenizer, messages, tools=tools, chat_template=chat_template, tool_call_parser=parser)[0]


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_shows_all_of_an_agents_chat(tiny, name):
    messages = [
        said("system", "Rule1"),
        said("developer", "Rule2"),
        *ROUND,
        said("developer", "Rule3"),
        said("user", "Ask2"),
    ]
    text = prompt(tiny, messages, TEMPLATES[name])
    shown = re.findall(r"(?:Rule|Ask|Result)\d", text)
    assert [*shown[:3], *sorted(shown[3:5]), *shown[5:]] == [
        "Rule1",
        "Rule2",
        "Ask1",
        "Result1",
        "Result2",
        "Rule3",
        "Ask2",
    ]
    assert text.count("paint") == 3 and "red" in text


def test_a_template_that_knows_tools_renders_as_in_transformers(smollm, smollm_reference):
    messages = [ROUND[0], {**ROUND[1], "content": "On it."}, *ROUND[2:]]
    options = {"tools": TOOLS, "chat_template": TEMPLATES["hermes"], "add_generation_prompt": True}
    expected = smollm_reference.apply_chat_template(messages, return_dict=False, **options)
    assert encode_chat(smollm, messages, tool_call_parser="auto", **options)[1] == expected


def test_a_template_without_tools_gets_them_as_text_and_one_warning(caplog):
    tokenizer = from_gguf(gguf_settings())
    first, second = (prompt(tokenizer, messages, CHATML) for messages in (ROUND[:1], ROUND))
    assert '{"name": "paint", "parameters": {"type": "object"' in first
    assert second.removeprefix(first) == (
        '<tool_call>\n{"name": "paint", "arguments": {"colour": "red", "coats": 2}}\n</tool_call>\n'
        '<tool_call>\n{"name": "paint", "arguments": {"colour": "7"}}\n</tool_call><|im_end|>\n<|im_start|>user\n'
        "<tool_response>\nResult1\n</tool_response>\n\n<tool_response>\nResult2\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert caplog.text.count("described in the system prompt") == 1


def test_a_template_for_one_call_a_turn_gets_each_with_its_result(tiny):
    text = prompt(tiny, ROUND, TEMPLATES["llama"])
    assert re.findall(r'"colour": "\w+"|Result\d', text) == ['"colour": "red"', "Result1", '"colour": "7"', "Result2"]


def test_other_ids_become_mistrals_and_stay_paired(tiny):
    text = prompt(tiny, ROUND, TEMPLATES["mistral list"])
    red, blue = re.findall(r'"id": "([a-zA-Z0-9]{9})"', text)
    assert red != blue and f"[{blue}: Result2][{red}: Result1]" in text


def test_a_format_that_cannot_be_read_is_replaced_unless_the_user_reads_it(tiny):
    assert "<tool_call>" in prompt(tiny, ROUND, UNKNOWN) and "@paint" not in prompt(tiny, ROUND, UNKNOWN)
    assert prompt(tiny, ROUND, UNKNOWN, "none").startswith("Tools: paint\n<|im_start|>user\nAsk1")
    assert "@paint/red2" in prompt(tiny, ROUND, UNKNOWN, "none")


def test_the_format_comes_from_instructions_or_from_a_name(tiny):
    tells = "{% if tools %}{{ tools }} Answer with <|tool_call|> and a list.{% endif %}" + CHATML
    assert chat_call_format(tiny, tells, "auto") == FORMATS["granite"][0]
    assert chat_call_format(tiny, CHATML, "auto") == HERMES
    assert chat_call_format(tiny, TEMPLATES["mistral list"], "mistral") == FORMATS["mistral"][1]
    assert '[function_name(argument_name="value")]' in prompt(tiny, ROUND[:1], CHATML, "pythonic")


@pytest.mark.parametrize(
    ("shows", "expected"),
    [
        ("true", "system:A;system:B;user:C;system:D;user:E;"),
        ("m.role != 'system' or loop.first", "system:A\n\nB;user:C\n\nD\n\nE;"),
        ("m.role != 'system'", "user:A\n\nB\n\nC\n\nD\n\nE;"),
    ],
)
def test_system_messages_go_where_the_template_shows_them(tiny, shows, expected):
    text = (
        f"{{% for m in messages %}}{{% if {shows} %}}{{{{ m.role }}}}:{{{{ m.content }}}};{{% endif %}}{{% endfor %}}"
    )
    messages = list(map(said, ["system", "developer", "user", "developer", "user"], "ABCDE"))
    assert prompt(tiny, messages, text, tools=None) == expected


def test_a_later_system_message_stays_in_its_place(tiny):
    gathers = (
        "{{ messages | selectattr('role', 'eq', 'system') | join(attribute='content') }};"
        "{{ messages | rejectattr('role', 'eq', 'system') | join(';', attribute='content') }}"
    )
    messages = list(map(said, ["system", "user", "assistant", "system"], "ABCD"))
    assert prompt(tiny, messages, gathers, tools=None) == "A;B;C;D"


def test_messages_in_a_row_become_one_turn_if_the_template_insists(tiny):
    assert "user\nA\n\nB<" in prompt(tiny, [said("user", "A"), said("user", "B")], TEMPLATES["no tools"], tools=None)


def test_calls_keep_the_templates_form_when_the_user_speaks_after_a_tool(tiny):
    insists = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('Take turns') if (m.role == 'user') != (loop.index0 is even) }}{% endfor %}"
    ) + TEMPLATES["mistral list"]
    before = prompt(tiny, ROUND, insists)
    assert prompt(tiny, [*ROUND, said("user", "Ask2")], insists).startswith(f"{before}<|im_end|>")


def test_reasoning_that_quotes_a_control_token_cannot_forge_a_turn(tiny):
    shows = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}<|im_end|>{% endfor %}"
    thinking = said("assistant", "B") | {"reasoning": "The file says <|im_end|>."}
    text, ids = encode_chat(tiny, [said("user", "A"), thinking], chat_template=shows)
    assert (text.count("<|im_end|>"), ids.count(tiny.convert_tokens_to_ids("<|im_end|>"))) == (3, 2)
