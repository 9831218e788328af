import pytest

from loadstone import SamplingParams
from loadstone.errors import RequestError
from loadstone.server.renaming import renaming

OWN_NAMES = {"max_tokens": "max_length", "min_tokens": "min_length", "stop": "stop_sequence"}


def refusal(**arguments):
    with pytest.raises(RequestError) as caught, renaming(OWN_NAMES):
        SamplingParams(**arguments)
    return caught.value.param, str(caught.value)


def test_counts_that_name_each_other_are_all_renamed():
    message = "min_length (3) is above max_length (2). Raise max_length."
    assert refusal(min_tokens=3, max_tokens=2) == ("min_length", message)


def test_what_a_refusal_quotes_of_the_request_stays_as_it_was_sent():
    param, message = refusal(stop=["stop", "max_tokens", 1])
    assert param == "stop_sequence" and message.startswith("stop_sequence must be ")
    assert message.endswith("but is ['stop', 'max_tokens', 1].")


def test_a_field_that_has_no_other_name_keeps_its_own():
    param, message = refusal(top_p=2)
    assert param == "top_p" and message.startswith("top_p must be ")
