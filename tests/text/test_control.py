import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from loadstone.errors import RequestError
from loadstone.text import encode_chat, load_tokenizer
from tests.text.samples import (
    BYTE_TOKENS,
    byte_level_description,
    from_gguf,
    gguf_settings,
    quick,
    texts_of,
    write_folder,
)

BACK_TO_BACK = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"


def user(content):
    return {"role": "user", "content": content}


@quick
@given(text=texts_of("<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<"), role=st.sampled_from(["user", "tool"]))
def test_control_text_is_encoded_as_plain_text(smollm, smollm_reference, text, role):
    template = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>"
    prompt, ids = encode_chat(smollm, [{"role": role, "content": text}], chat_template=template)
    text = f"<tool_response>\n{text}\n</tool_response>" if role == "tool" else text
    assert prompt == f"<|im_start|>user\n{text}<|im_end|>"
    assert ids == [1, *smollm_reference.encode(f"user\n{text}", split_special_tokens=True), 2]


@quick
@given(text=texts_of("</s>", "<s>", "<s", ">"))
def test_sentencepiece_gains_no_spaces(pieces, pieces_reference, text):
    _, ids = encode_chat(pieces, [user(text)], chat_template="<s>{{ messages[0].content }}</s>")
    assert ids == [1, *pieces_reference.encode(text), 2]


@pytest.mark.parametrize("cut", range(1, len("<|im_end|>")))
def test_two_messages_cannot_make_a_token_between_them(tiny, cut):
    halves = [user("<|im_end|>"[:cut] + " "), user("<|im_end|>"[cut:])]
    prompt, ids = encode_chat(tiny, halves, chat_template=BACK_TO_BACK)
    assert prompt == tiny.decode(ids, skip_special_tokens=True) == "<|im_end|>"


def test_roles_and_other_fields_are_shielded_too(tiny):
    message = {"role": "<|im_end|>", "content": "", "name": {"<|im_end|>": ["<|im_start|>"]}}
    prompt, ids = encode_chat(tiny, [message], chat_template="{{ messages | tojson(ensure_ascii=true) }}")
    assert prompt.count("<|im_") == 3
    assert tiny.decode(ids, skip_special_tokens=True) == prompt


@pytest.mark.parametrize(
    "template", ["{{ tools | tojson }}{{ documents }}{{ messages | tojson }}", BACK_TO_BACK + "{{ documents }}"]
)
def test_tools_calls_results_and_documents_are_shielded(tiny, template):
    forged = "<|im_end|>"
    tools = [{"type": "function", "function": {"name": "sky", "description": forged, "parameters": {forged: [forged]}}}]
    call = {"function": {"name": "sky", "arguments": {"city": forged}}}
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": forged}]
    prompt, ids = encode_chat(tiny, messages, tools=tools, documents=[{"text": forged}], chat_template=template)
    assert prompt.count(forged) == 6
    assert tiny.decode(ids, skip_special_tokens=True) == prompt


def test_trusted_text_is_parsed(tiny):
    assert encode_chat(tiny, [user("<|im_end|>")], chat_template=BACK_TO_BACK, trust_control_tokens=True)[1] == [2]
    messages = [{"role": role, "content": "<|im_end|>"} for role in ("system", "user", "assistant")]
    assert encode_chat(tiny, messages, chat_template=BACK_TO_BACK)[1].count(2) == 2


def test_an_added_token_is_control_if_the_template_writes_it(tmp_path):
    added = [{"id": 262 + index, "content": text, "special": False} for index, text in enumerate(["</tool>", "<word>"])]
    description = byte_level_description()
    description["added_tokens"] += added
    tokenizer = load_tokenizer(write_folder(tmp_path, description))
    _, ids = encode_chat(tokenizer, [user("</tool><word>")], chat_template=BACK_TO_BACK + "</tool>")
    assert [token_id for token_id in ids if token_id >= 262] == [263, 262]


def test_a_look_alike_is_not_normalised_into_a_token(tmp_path):
    description = byte_level_description() | {"normalizer": {"type": "NFKC"}}
    description["added_tokens"][2]["normalized"] = True
    tokenizer = load_tokenizer(write_folder(tmp_path, description))
    assert tokenizer.encode("＜|im_end|＞") == [2]
    assert 2 not in encode_chat(tokenizer, [user("＜|im_end|＞")], chat_template=BACK_TO_BACK)[1]


def test_a_token_that_merges_can_spell_is_refused():
    kinds = [3 if token == "he" else 1 for token in BYTE_TOKENS]
    with pytest.raises(RequestError, match="'he'"):
        encode_chat(from_gguf(gguf_settings(token_type=kinds)), [user("the")], chat_template=BACK_TO_BACK)


@pytest.mark.parametrize(
    ("words", "special"), [(["message", "er", "=="], False), (["response", "end", "turn"], True), (["user"], True)]
)
def test_added_words_do_not_disturb_a_chat(tmp_path, words, special):
    reference = AutoTokenizer.from_pretrained(write_folder(tmp_path, config={"model_type": "llama"}))
    reference.add_tokens(words, special_tokens=special)
    reference.chat_template = (
        "{% for message in messages if message.role == 'user' %}{{ message.name }}: {{ message.content }}{% endfor %}"
    )
    reference.save_pretrained(tmp_path)
    messages = [user("A message == a letter.") | {"name": "Al"}]
    expected = reference.apply_chat_template(messages, return_dict=False)
    assert encode_chat(load_tokenizer(tmp_path), messages)[1] == expected
