from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given

from loadstone.errors import RequestError
from loadstone.text import longest_token_chars, token_bytes
from tests.text.samples import quick, texts_of


@quick
@given(text=texts_of().filter(bool))
def test_token_bytes_add_up_to_the_running_text(smollm, pieces, text):
    for tokenizer, prefix in ((smollm, ""), (pieces, " ")):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(token_bytes(tokenizer, token_id) for token_id in ids) == (prefix + text).encode()


def test_no_token_is_longer_than_the_bound(smollm):
    longest = max(len(smollm.decode(token_id)) for token_id in range(len(smollm)))
    assert longest <= longest_token_chars(smollm) <= 4 * longest


def test_decodes_arrays_and_rows_past_the_tokenizer(smollm):
    assert smollm.decode(np.array([*smollm.encode("Hi there"), len(smollm)])) == "Hi there"


@pytest.mark.parametrize(("text", "words"), [("a\ud83d", "U\\+D83D"), (b"a", "bytes")])
def test_what_is_not_text_is_refused(tiny, text, words):
    with pytest.raises(RequestError, match=words):
        tiny.encode(text)


def test_threads_share_a_tokenizer(smollm):
    texts = [f"{number} llamas 🦙 " * 200 for number in range(32)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: smollm.decode(smollm.encode(text)), texts)) == texts
