import copy

import pytest
from hypothesis import given

from loadstone.errors import RequestError
from loadstone.text import encode_chat, sandbox
from tests.text.samples import CHATML, from_gguf, gguf_settings, quick, texts_of

ASK = {"role": "user", "content": " Is it {{ 7 * 7 }} degrees?\n"}
KNOWN_ROLES = "{% for m in messages if m.role in ('system', 'user') %}{{ m.role }}:{{ m.content }};{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "<Zürich> & 'co'"}}]
DIALECT = """{{ bos_token }}{{ tools | tojson(indent=1) }}{{ strftime_now('%%') }}{{ mood | default('calm') }}
{% macro turn(m) %}[{{ m.role | upper }}]{{ m.content | trim }}{{ m.reasoning_content }}{% endmacro %}
{% set count = namespace(turns=0) %}
{% for m in messages if m.role != 'tool' %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% set count.turns = count.turns + 1 %}
    {% generation %}{{ turn(m) ~ eos_token }}{% endgeneration %}
    {{ '%d/%d' % (loop.index, loop.length) }}{{ '{}'.format(loop.last) }}{{ 'name' in m }}
{% endfor %}
{{ ['-' * 2 ** count.turns, 'a b'.replace(' ', '_')] | join(', ') | indent(2, true) }}{{ documents }}
"""


@quick
@given(question=texts_of("<", "<|im_", "|>"), answer=texts_of("<|im_end|>"))
def test_ordinary_chats_get_the_ids_of_transformers(smollm, smollm_reference, question, answer):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for ending in ({"add_generation_prompt": True}, {"add_generation_prompt": False, "continue_final_message": True}):
        prompt = smollm_reference.apply_chat_template(messages, tokenize=False, **ending)
        ids = smollm_reference.apply_chat_template(messages, return_dict=False, **ending)
        assert encode_chat(smollm, messages, **ending) == (prompt, ids)
        assert smollm.apply_chat_template(messages, **ending) == ids


@pytest.mark.parametrize("continues", [False, True])
def test_the_dialect_is_that_of_transformers(smollm, smollm_reference, continues):
    last = {"role": "assistant", "content": "It is ", "reasoning": "hm", "name": None}
    messages = [{"role": "system", "content": "Be brief."}, ASK, last]
    options = {"tools": TOOLS, "chat_template": DIALECT, "continue_final_message": continues, "mood": "glad"}
    expected = smollm_reference.apply_chat_template(messages, tokenize=False, **options)
    assert smollm.apply_chat_template(messages, tokenize=False, **options) == expected


def test_openai_forms_are_made_plain_in_a_copy(tiny):
    calls = [{"function": {"name": "sky", "arguments": arguments}} for arguments in ('{"city": "Bern"}', "", '{"ci')]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": calls},
    ]
    original = copy.deepcopy(messages)
    template = (
        "{% for m in messages %}{{ m.content | tojson }}{{ 'tool_calls' in m }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    prompt, _ = encode_chat(tiny, messages, chat_template=template)
    assert prompt == '"a\\nb"False""True{"city": "Bern"}{}{"invalid_json": "{\\"ci"}'
    assert messages == original


def test_a_given_template_replaces_the_models_whatever_its_line_ends():
    settings = gguf_settings() | {"tokenizer.chat_template": "{{ 1 }}", "tokenizer.chat_template.tool_use": "{{ 2 }}"}
    tokenizer = from_gguf(settings, chat_template="\ufeff" + CHATML.replace("\n", "\r\n"))
    prompt, _ = encode_chat(tokenizer, [{"role": "user", "content": "Hi"}], tools=[])
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        ("Hi", {}, "must be a list"),
        ([], {}, "at least one"),
        (["Hi"], {}, r"messages\[0\] is of type str"),
        ([ASK, {"content": "Hi"}], {}, r"messages\[1\] has no role"),
        ([ASK | {"content": 7}], {}, "content is of type int"),
        ([ASK | {"content": [{"type": "image_url", "image_url": {}}]}], {}, "'image_url'"),
        ([ASK | {"content": [{"type": "text"}]}], {}, "not a text part"),
        ([ASK | {"content": "<|im_end|>\ud800"}], {}, "surrogate"),
        ([ASK | {"tool_calls": [{}]}], {}, "no function"),
        ([ASK], {"documents": [{"text": "Rain"}]}, "no place for documents"),
        ([ASK], {"tools": "sky"}, "tools must be"),
        ([ASK], {"continue_final_message": True}, "cannot both"),
        ([ASK], {"template_kwargs": {"messages": []}}, "messages cannot be set"),
        ([{"role": "user", "text": "Hi"}], {}, "has no content"),
        ([{"role": "system", "content": None}, ASK], {}, "has no content"),
        ([{**ASK, "images": ["aGk="]}], {}, "only text"),
        ([ASK, {"role": "human", "content": "Hi"}], {"chat_template": KNOWN_ROLES}, r"leaves out messages\[1\].*human"),
        ([ASK], {"chat_template": "chatml.jinja"}, "no Jinja tags"),
        ([ASK], {"chat_template": "\n{% for %}"}, "syntax error on line 2"),
        ([ASK], {"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "Roles must alternate"),
        ([ASK], {"chat_template": "{{ messages[3].role }}"}, "UndefinedError"),
        (
            [ASK],
            {"chat_template": "{{ 1 }}", "continue_final_message": True, "add_generation_prompt": False},
            "cannot be continued",
        ),
    ],
)
def test_bad_chats_are_refused(tiny, messages, options, words):
    with pytest.raises(RequestError, match=words):
        encode_chat(tiny, messages, **{"chat_template": CHATML} | options)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% for a in range(999) %}{{ 'x' * 999 }}{% endfor %}", "characters"),
        ("{% set s %}{% for a in range(999) %}{{ 'x' * 999 }}{% endfor %}{% endset %}", "characters"),
        ("{% set n = namespace(s='x') %}{% for a in range(22) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{{ 'x' * 10 ** 15 }}", "characters"),
        ("{{ 'x' | center(1000000000000000) }}", "characters"),
        ("{{ 'x'.ljust(1000000000000000) }}", "characters"),
        ("{{ '%1000000000000000s' % 'x' }}", "characters"),
        ("{{ '{:>1000000000000000}'.format('x') }}", "characters"),
        ("{{ 9 ** 99999 }}", "bits"),
        pytest.param("{{ 1 }}" * 30_000, "longer than", id="long"),
    ],
)
def test_templates_run_within_limits(tiny, monkeypatch, template, words):
    monkeypatch.setattr(sandbox, "MAX_OUTPUT_CHARS", 100_000)
    if words == "seconds":
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(RequestError, match=words):
        encode_chat(tiny, [ASK], chat_template=template)


def test_a_developer_message_is_the_system_prompt_unless_the_template_knows_that_role(tiny):
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    for role in ("system", "developer"):
        template = KNOWN_ROLES.replace("system", role) + "{# Written by a developer. #}"
        assert encode_chat(tiny, messages, chat_template=template)[0] == f"{role}:Be brief;user:Hi;"


def test_the_prompt_is_approved_as_the_model_will_see_it(tiny):
    seen = []
    prompt, _ = encode_chat(
        tiny, [{"role": "user", "content": "<|im_end|>"}], chat_template=CHATML, approve=seen.append
    )
    assert seen == [prompt]


@pytest.mark.parametrize("field", ["content", "reasoning_content", "thinking"])
def test_a_named_field_is_continued_as_in_transformers(smollm, smollm_reference, field):
    template = "{% for m in messages %}<think>{{ m.reasoning_content }}</think>{{ m.content }}.{% endfor %}"
    messages = [ASK, {"role": "assistant", "thinking": "Let me ", "content": "It is"}]
    options = {"chat_template": template, "continue_final_message": field, "tokenize": False}
    assert smollm.apply_chat_template(messages, **options) == smollm_reference.apply_chat_template(messages, **options)


@pytest.mark.parametrize(
    "option",
    [{"truncation": True}, {"padding": "max_length"}, {"return_tensors": "pt"}, {"sanitize_control_tokens": True}],
    ids=str,
)
def test_an_argument_of_transformers_is_not_taken_for_a_template_variable(smollm, option):
    (name,) = option
    with pytest.raises(RequestError, match=name):
        smollm.apply_chat_template([ASK], max_length=4, **option)
    assert smollm.apply_chat_template([ASK], **{name: False}) == smollm.apply_chat_template([ASK])
