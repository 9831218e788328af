import pytest

from loadstone.text import Reasoning, encode_chat, reasoning_after
from loadstone.text.parts import Said, Thought
from tests.text.calling import read
from tests.text.samples import BYTE_TOKENS, CHATML, from_gguf, gguf_settings

THINK = ("<think>", "</think>")
MAY, OPENED, RESUMED = Reasoning(*THINK, False), Reasoning(*THINK, True), Reasoning(*THINK, True, resumed=True)
KNOWS = CHATML + "{# </think> #}"
OPENS = CHATML.replace("assistant\n", "assistant\n<think>\n")
ALWAYS_OPENS = "{% for m in messages %}{{ '<think>' if m.role == 'assistant' }}{{ m.content }};{% endfor %}"


def found(tokenizer, template, begun=None, parser="auto"):
    last = None if begun is None else {"role": "assistant", "content": begun}
    messages = [{"role": "user", "content": "What is <think>"}, *filter(None, [last])]
    ending = {"add_generation_prompt": not last, "continue_final_message": bool(last)}
    prompt, _ = encode_chat(tokenizer, messages, chat_template=template, **ending)
    return reasoning_after(tokenizer, prompt, template, False, parser=parser, continued=last)


@pytest.mark.parametrize(
    ("template", "begun", "expected"),
    [
        (CHATML, None, None),
        (KNOWS, None, MAY),
        (OPENS, None, OPENED),
        (OPENS.replace("<think>\n", "<think>\n\n</think>\n\n"), None, None),
        (CHATML + "{# [/THINK] #}", None, Reasoning("[THINK]", "[/THINK]", False)),
        (KNOWS, "", MAY),
        (KNOWS, "<think>\n", OPENED),
        (KNOWS, "<think>Well, ", RESUMED),
        (ALWAYS_OPENS, "Well, ", RESUMED),
        (KNOWS, "<think>Well.</think>It is", None),
        (KNOWS, "It is", None),
    ],
)
def test_the_prompt_shows_where_reasoning_stands(tiny, template, begun, expected):
    assert found(tiny, template, begun) == expected


def test_the_vocabulary_or_a_named_parser_can_speak_for_the_template(tiny):
    settings = gguf_settings(tokens=[*BYTE_TOKENS, *THINK])
    settings["tokenizer.ggml.token_type"] += [4, 4]
    assert found(from_gguf(settings), CHATML) == found(tiny, CHATML, parser="qwen3") == MAY
    assert found(tiny, OPENS, parser="none") is None


@pytest.mark.parametrize(
    ("reasoning", "text", "parts"),
    [
        (MAY, "\n<think>\nHm.\n\nYes.\n</think>\n\n  It is. ", [Thought("Hm.\n\nYes."), Said("  It is. ")]),
        (MAY, "<think>\n\n</think>\n\nIt is", [Said("It is")]),
        (MAY, " It is <think>x</think>", [Said(" It is <think>x</think>")]),
        (MAY, "<thin", [Said("<thin")]),
        (OPENED, "Hm</think>It</think>", [Thought("Hm"), Said("It</think>")]),
        (OPENED, "<think>\nHm</think>It", [Thought("Hm"), Said("It")]),
        (OPENED, "Cut off </thi", [Thought("Cut off </thi")]),
        (RESUMED, " more</think>It", [Thought(" more"), Said("It")]),
        (None, "<think>Hm</think>", [Said("<think>Hm</think>")]),
    ],
)
def test_reasoning_is_split_from_the_answer(reasoning, text, parts):
    assert read(text, reasoning=reasoning)[0] == read(list(text), reasoning=reasoning)[0] == parts
