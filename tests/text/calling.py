"""Tools, and small templates that write their calls as models' own do."""

import json

from loadstone.text.answer import AnswerParser
from loadstone.text.calls.reading import Calling
from loadstone.text.calls.tool import Tool
from loadstone.text.parts import CallArguments, CallStart, joined

PAINT = {
    "type": "object",
    "properties": {"colour": {"type": "string"}, "coats": {"type": "integer"}},
    "required": ["colour"],
}
RED, BLUE = {"colour": "red", "coats": 2}, {"colour": "7"}


def function(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def template(calls, result="<|im_start|>user\n{{ m.content }}<|im_end|>\n", opening=""):
    """ChatML, in which `calls` writes those of the message `m`."""
    return (
        "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join(' ') }}\n{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}" + result + "{% else %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


def _each(call, between=""):
    return (
        "{% for c in m.tool_calls %}{% set name, args = c.function.name, c.function.arguments %}"
        f"{call}{{{{ '' if loop.last else '{between}' }}}}{{% endfor %}}"
    )


_OBJECT = '{"name": "{{ name }}", "arguments": {{ args | tojson }}}'
_SHORT_ID = "{{ raise_exception('Ids have 9 characters') if ID | length != 9 }}"
_HERMES = "{{ '\\n' if m.content }}" + _each(f"<tool_call>\n{_OBJECT}\n</tool_call>", r"\n")
_ITEMS = "{% for key, value in args | items %}"
TEMPLATES = {
    "hermes": template(_HERMES),
    "llama": template(
        "{{ raise_exception('One call at a time') if m.tool_calls[1:] }}"
        + _each(_OBJECT.replace("arguments", "parameters"))
    ),
    "mistral list": template(
        "[TOOL_CALLS][" + _each(_SHORT_ID.replace("ID", "c.id") + _OBJECT[:-1] + ', "id": "{{ c.id }}"}', ", ") + "]",
        result=_SHORT_ID.replace("ID", "m.tool_call_id") + "[{{ m.tool_call_id }}: {{ m.content }}]",
    ),
    "mistral args": template(_each("[TOOL_CALLS]{{ name }}[ARGS]{{ args | tojson }}")),
    "deepseek": template(
        "<｜tool▁calls▁begin｜>"
        + _each(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name + '\n```json\n' + args }}\n```<｜tool▁call▁end｜>",
            r"\n",
        )
        + "<｜tool▁calls▁end｜>"
    ),
    "xml": template(
        _each(
            "<tool_call>\n<function={{ name }}>\n" + _ITEMS + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>",
            r"\n",
        )
    ),
    "glm": template(
        _each(
            "<tool_call>{{ name }}" + _ITEMS + "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>"
            "{% endfor %}</tool_call>"
        )
    ),
    "pythonic": template(
        "["
        + _each("{{ name }}(" + _ITEMS + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})", ", ")
        + "]"
    ),
    "phi": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ m.tools }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n"
    ),
    "no tools": (
        "{% for m in messages %}{{ raise_exception('Users and the model take turns') "
        "if m.role != ['user', 'assistant'][loop.index0 % 2] }}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% endfor %}{{ '<|im_start|>assistant\\n' }}"
    ),
}
_RED, _BLUE = (json.dumps({"name": "paint", "arguments": each}) for each in (RED, BLUE))
ANSWERS = {
    "hermes": f"<tool_call>\n{_RED}\n</tool_call>\n<tool_call>\n{_BLUE}\n</tool_call>",
    "llama": f"<|python_tag|>{_RED}; {_BLUE}".replace("arguments", "parameters"),
    "mistral list": f"[TOOL_CALLS][{_RED}, {_BLUE}]",
    "mistral args": '[TOOL_CALLS]paint[ARGS]{"colour": "red", "coats": 2}[TOOL_CALLS]paint[ARGS]{"colour": "7"}',
    "deepseek": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>paint\n```json\n"
    '{"colour": "red", "coats": 2}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>paint\n'
    '```json\n{"colour": "7"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    "xml": "<tool_call>\n<function=paint>\n<parameter=colour>\nred\n</parameter>\n<parameter=coats>\n2\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=paint>\n<parameter=colour>\n7\n</parameter>\n</function>\n"
    "</tool_call>",
    "glm": "<tool_call>paint<arg_key>colour</arg_key><arg_value>red</arg_value><arg_key>coats</arg_key><arg_value>2"
    "</arg_value></tool_call><tool_call>paint<arg_key>colour</arg_key><arg_value>7</arg_value></tool_call>",
    "pythonic": '[paint(colour="red", coats=2), paint(colour="7")]',
    "phi": f"<|tool_call|>[{_RED}, {_BLUE}]<|/tool_call|>",
}
"""How each model paints RED and then BLUE."""
ANSWERS["no tools"] = ANSWERS["hermes"]


def read(pieces, format=None, reasoning=None, schema=PAINT, hidden=(), **options):
    """The parts, with each call as its name and its arguments' text, and whether there are calls that are all whole."""
    calling = format and Calling(format, {"paint": Tool("paint", schema)}, **options)
    parser = AnswerParser(reasoning, calling, hidden)
    parts = [part for piece in ([pieces] if isinstance(pieces, str) else pieces) for part in parser.push(piece)]
    shown = []
    for part in joined([*parts, *parser.push("", last=True)]):
        if isinstance(part, CallArguments):
            shown[-1] = (shown[-1], part.text)
        else:
            shown.append(part.name if isinstance(part, CallStart) else part)
    return shown, parser.made_calls


HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% if tools %}<|start|>developer<|message|>{% for t in tools %}{{ t.function.name }} "
    "{% for p in t.function.parameters.properties.values() if p.enum and 'default' in p %}{{ '=' + p.default }}"
    "{% endfor %}{% endfor %}<|end|>{% endif %}{% set last = namespace(name='') %}"
    "{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('Not both') if m.content and m.thinking }}{% set last.name = m.tool_calls[0].function.name %}"
    "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}"
    "<|end|>{% endif %}<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>"
    "{{ m.content | tojson }}<|end|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
GEMMA4_TOKENS = [
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
]
GEMMA4 = (
    """{% macro value(v) %}{{ '<|"|>' + v + '<|"|>' if v is string else v }}{% endmacro %}"""
    "{% if tools %}<|turn>system\n{{ tools | map(attribute='function.name') | join(' ') }}<turn|>\n{% endif %}"
    "{% set turn = namespace(open=false) %}{% for m in messages if m.role != 'tool' %}"
    "{% if not turn.open %}<|turn>{{ m.role | replace('assistant', 'model') }}\n{% endif %}"
    "{% if m.tool_calls and m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
    "{% for k, v in c.function.arguments | dictsort %}{{ k }}:{{ value(v) }}{{ ',' if not loop.last }}{% endfor %}"
    "}<tool_call|>{% endfor %}{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|tool_response>response:{{ c.function.name }}{value:{{ value(r.content) }}}<tool_response|>{% endfor %}"
    "{% endfor %}{{ m.content }}{% set turn.open = m.tool_calls %}"
    "{{ '<turn|>\n' if m.content or not m.tool_calls }}{% endfor %}"
    "{% if add_generation_prompt and not turn.open %}<|turn>model\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)
