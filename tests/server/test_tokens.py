import pytest
import transformers

from tests.server.harness import CHAT, CONTEXT, HELLO, NAME, refusal

TEXT = "Déjà vu, 世界!\n"


@pytest.fixture(scope="module")
def reference(tiny_folder):
    return transformers.AutoTokenizer.from_pretrained(tiny_folder)


@pytest.mark.parametrize("prefix", ["", "/v1"])
@pytest.mark.parametrize("text", ["", TEXT, TEXT * CONTEXT], ids=["empty", "short", "longer than the context"])
def test_a_text_goes_to_transformers_tokens_and_back(served, reference, prefix, text):
    ids = reference.encode(text)
    assert served.whole(f"{prefix}/tokenize", model=NAME, prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": CONTEXT,
        "tokens": ids,
        "token_strs": reference.convert_ids_to_tokens(ids),
    }
    assert served.whole(f"{prefix}/detokenize", tokens=ids)["prompt"] == text


def test_a_chat_has_the_tokens_that_its_completion_would(served):
    chat = {"messages": [{"role": "user", "content": f"Say {served.engine.tokenizer.eos_token}"}]}
    used = served.whole(CHAT, **chat, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert served.whole("/tokenize", **chat)["tokens"] == used


def test_a_chat_longer_than_the_context_is_counted(served, reference):
    messages = [{"role": "user", "content": TEXT * CONTEXT}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert served.whole("/tokenize", messages=messages)["tokens"] == expected


def test_llama_servers_forms(served, reference):
    ids = reference.encode("aé")
    assert served.whole("/tokenize", content="aé")["tokens"] == ids
    pieces = served.whole("/tokenize", content="aé", with_pieces=True)["tokens"]
    assert pieces == [{"id": each, "piece": piece} for each, piece in zip(ids, ["a", [0xC3], [0xA9]], strict=True)]
    assert served.whole("/detokenize", tokens=ids)["content"] == "aé"


def test_the_tokenizer_is_described_as_lm_evaluation_harness_needs(served, reference):
    info = served.web.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (reference.eos_token, reference.chat_template)
    end = served.whole("/tokenize", prompt=info["eos_token"], add_special_tokens=False)
    assert end["tokens"] == [reference.eos_token_id]


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("/v1/tokenize", {}, "exactly one"),
        ("/v1/tokenize", {"prompt": "a", "messages": HELLO}, "exactly one"),
        ("/v1/tokenize", {"prompt": "\ud800"}, "surrogate"),
        ("/v1/tokenize", {"messages": []}, "messages"),
        ("/v1/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        *(("/detokenize", {"tokens": [bad]}, "out of range") for bad in (-1, 2**64, "a", True)),
    ],
)
def test_bad_requests_are_refused(served, route, body, said):
    assert said in refusal(served.post(route, **body))
