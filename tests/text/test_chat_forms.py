"""Stand-in templates, and the end of turn."""

import pytest
from hypothesis import given
from transformers import PreTrainedTokenizerBase

from loadstone.errors import RequestError
from loadstone.text import TextStream, chat_turn_end, encode_chat, template_origin
from loadstone.text.tidy import SpaceTidier
from tests.text.calling import HARMONY_TOKENS
from tests.text.samples import BYTE_TOKENS, CHATML, from_gguf, gguf_settings, quick, texts_of

CHAT = [
    {"role": role, "content": text}
    for role, text in [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?")]
]
TRANSCRIPT = "System: Be brief.\nUser: Hi\nAssistant: Yes?\nUser: Why?\nAssistant:"
USUAL = {
    "gemma3": (
        "<start_of_turn> <end_of_turn>",
        "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nYes?<end_of_turn>\n"
        "<start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n",
        "<end_of_turn>",
    ),
    "qwen3moe": (
        "",
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes?"
        "<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>",
    ),
    "phi3": (
        "<|system|> <|user|> <|assistant|> <|end|>",
        "<|system|>\nBe brief.<|end|>\n<|user|>\nHi<|end|>\n<|assistant|>\nYes?<|end|>\n<|user|>\nWhy?<|end|>\n"
        "<|assistant|>\n",
        "<|end|>",
    ),
    "phi3 of Phi-4": (
        "<|im_sep|>",
        "<|im_start|>system<|im_sep|>Be brief.<|im_end|><|im_start|>user<|im_sep|>Hi<|im_end|><|im_start|>assistant"
        "<|im_sep|>Yes?<|im_end|><|im_start|>user<|im_sep|>Why?<|im_end|><|im_start|>assistant<|im_sep|>",
        "<|im_end|>",
    ),
    "gemma4": (
        "<|turn> <turn|>",
        "<s><|turn>system\nBe brief.<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\nYes?<turn|>\n<|turn>user\nWhy?"
        "<turn|>\n<|turn>model\n",
        "<turn|>",
    ),
    "glm4": (
        "[gMASK] <sop> <|system|> <|user|> <|assistant|>",
        "[gMASK]<sop><|system|>\nBe brief.<|user|>\nHi<|assistant|>\nYes?<|user|>\nWhy?<|assistant|>\n",
        "<|user|>",
    ),
    "granite": (
        "<|start_of_role|> <|end_of_role|> <|end_of_text|>",
        "<|start_of_role|>system<|end_of_role|>Be brief.<|end_of_text|>\n<|start_of_role|>user<|end_of_role|>Hi"
        "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>Yes?<|end_of_text|>\n<|start_of_role|>user"
        "<|end_of_role|>Why?<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
        "<|end_of_text|>",
    ),
    "llama of Mistral": ("[INST] [/INST]", "<s>[INST]Be brief.\n\nHi[/INST]Yes?</s>[INST]Why?[/INST]", "</s>"),
    "llama": (
        "<|start_header_id|> <|end_header_id|> <|eot_id|>",
        "<s><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|><|start_header_id|>user<|end_header_id|>"
        "\n\nHi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nYes?<|eot_id|><|start_header_id|>user"
        "<|end_header_id|>\n\nWhy?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
}


def model_of(family, markers="", template=None, **changes):
    tokens = [*BYTE_TOKENS, "<s>", "</s>", *markers.split()]
    kinds = [3 if len(token) > 2 and token[0] in "<[" else 1 for token in tokens]
    settings = gguf_settings(tokens=tokens, token_type=kinds, bos_token_id=262, eos_token_id=263, **changes)
    return from_gguf(settings | {"general.architecture": family, "tokenizer.chat_template": template})


@pytest.mark.parametrize("case", USUAL)
def test_a_family_gets_its_usual_template(case):
    markers, expected, end = USUAL[case]
    tokenizer = model_of(case.split()[0], markers, add_bos_token=True)
    assert encode_chat(tokenizer, CHAT) == (expected, tokenizer.encode(expected, add_special_tokens=False))
    assert chat_turn_end(tokenizer).token_id == tokenizer.convert_tokens_to_ids(end)
    assert template_origin(tokenizer).endswith("usual one")
    assert tokenizer.chat_template is None


def test_gpt_oss_gets_harmony_in_which_the_end_of_a_message_ends_no_turn():
    tokenizer = model_of("gpt-oss", " ".join(HARMONY_TOKENS))
    assert encode_chat(tokenizer, CHAT)[0].endswith(
        "<|end|><|start|>developer<|message|>Be brief.<|end|><|start|>user<|message|>Hi<|end|><|start|>assistant"
        "<|channel|>final<|message|>Yes?<|end|><|start|>user<|message|>Why?<|end|><|start|>assistant"
    )
    assert chat_turn_end(tokenizer) is None


def test_mistral_has_spaces_in_a_sentencepiece_vocabulary(pieces_settings):
    more = {"tokens": ["[INST]", "[/INST]"], "scores": [0.0, 0.0], "token_type": [3, 3]}
    changes = {(key := f"tokenizer.ggml.{name}"): pieces_settings[key] + values for name, values in more.items()}
    tokenizer = from_gguf(pieces_settings | changes | {"general.architecture": "llama"})
    assert encode_chat(tokenizer, CHAT[1:])[0] == "<s>[INST] Hi[/INST] Yes?</s>[INST] Why?[/INST]"


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi3"])
def test_without_markers_a_chat_is_a_transcript_that_starts_like_any_text(family):
    tokenizer = model_of(family, add_bos_token=True, add_eos_token=True)
    ids = tokenizer.encode(TRANSCRIPT)[:-1]
    assert encode_chat(tokenizer, CHAT) == (TRANSCRIPT, ids)
    assert tokenizer.apply_chat_template(CHAT, add_generation_prompt=True) == ids
    assert (template_origin(tokenizer), chat_turn_end(tokenizer).text) == ("a plain transcript", "\nUser:")


def test_t5_is_asked_one_question_as_it_is(t5, t5_gguf):
    for tokenizer in (t5, t5_gguf):
        assert encode_chat(tokenizer, CHAT[1:2]) == ("Hi", [2018, 1])
        assert encode_chat(tokenizer, CHAT[1:2], add_special_tokens=True)[1] == [2018, 1]
        assert encode_chat(tokenizer, CHAT) == (TRANSCRIPT, tokenizer.encode(TRANSCRIPT))
        assert chat_turn_end(tokenizer) is None


@quick
@given(text=texts_of("</s>", "<pad>", "＜/s＞", "</\x01s>", "<extra_id_0>", "<", "/s>"))
def test_a_message_cannot_end_t5s_input(t5, t5_gguf, t5_reference, text):
    ours, from_file = (encode_chat(each, [{"role": "user", "content": text}])[1] for each in (t5, t5_gguf))
    assert from_file == t5_reference.encode(text, add_eos=True)
    assert [token_id for token_id in ours if token_id < 2 or token_id >= 32000] == [1]


def test_a_stand_in_is_logged_once_when_it_is_first_used(caplog):
    tokenizer = model_of("qwen2")
    encode_chat(tokenizer, CHAT, chat_template=CHATML)
    assert not caplog.messages
    encode_chat(tokenizer, CHAT)
    tokenizer.apply_chat_template(CHAT)
    (line,) = caplog.messages
    assert "no chat template, so chats use Qwen's usual one" in line


def test_the_origin_of_other_templates():
    assert template_origin(model_of("qwen2", template=CHATML)) == "the model's own"
    assert template_origin(from_gguf(gguf_settings(), chat_template=CHATML)) == "given"


def test_a_stand_in_shows_tools_as_text():
    tokenizer, tools = model_of("gemma2", USUAL["gemma3"][0]), [{"type": "function", "function": {"name": "sky"}}]
    messages = [*CHAT, {"role": "assistant", "tool_calls": tools}, {"role": "tool", "content": "Rain"}]
    prompt, _ = encode_chat(tokenizer, messages, tools=tools)
    assert prompt.count('{"name": "sky"') == 2 and "<tool_response>\nRain\n" in prompt
    with pytest.raises(RequestError, match="no form for tools"):
        tokenizer.apply_chat_template(CHAT, tools=tools)


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content }} <|im_end|>\n</s>", ("<|im_end|>", 2)),
        ("<|im_start|>{{ m.role }}\n{{ m.content }}", ("<|im_start|>", 1)),
        ("{{ m.content }}<|unknown|>\n", ("<|unknown|>", None)),
        ("### {{ m.role }}:\n{{ m.content }}\n\n", ("\n### user:", None)),
        ("{% for tool in tools %}{% endfor %}{{ m.content }}</s>", ("</s>", 263)),
        ("{{ m.content }}.", None),
        ("{{ raise_exception('A system message must come first') }}", None),
    ],
)
def test_the_end_of_turn_is_what_follows_an_answer(turn, expected):
    end = chat_turn_end(model_of("llama", template=f"{{% for m in messages %}}{turn}{{% endfor %}}"))
    assert (end and (end.text, end.token_id)) == expected


@quick
@given(text=texts_of(" ", "'", "n", "t", "s", "ve", ",", " ' ", " n"))
def test_spaces_are_tidied_in_a_stream_as_in_a_whole_text(text):
    tidier = SpaceTidier()
    streamed = "".join(map(tidier.tidied, text)) + tidier.tidied("", final=True)
    assert streamed == PreTrainedTokenizerBase.clean_up_tokenization(None, text)


def test_a_stop_string_is_found_in_what_the_tidying_held_back(t5):
    stream = TextStream(t5, [], stop=[" n"])
    assert "".join(map(stream.push, t5.encode("Hello . n"))) + stream.finish() == "Hello."
    assert stream.stopped_by == " n"
