"""The description of the routes, and requests made up from it."""

import os

import hypothesis
import pytest
import schemathesis
from schemathesis import GenerationMode

from tests.server.harness import serving

# More finds more: FUZZ_EXAMPLES=300 takes some minutes.
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 4))


@pytest.fixture(scope="module")
def described(tiny_folder):
    with serving(tiny_folder, server={"any_model_name": True}, max_model_len=96) as served:
        yield served, schemathesis.openapi.from_dict(served.web.get("/openapi.json").json())


def test_the_description_is_valid_and_has_every_body(described):
    _, schema = described
    schema.validate()
    posts = {path: item["post"] for path, item in schema.raw_schema["paths"].items() if "post" in item}
    assert [path for path, post in posts.items() if "requestBody" not in post] == ["/ping"]


@pytest.mark.parametrize("mode", list(GenerationMode))
def test_no_request_gives_a_server_error(described, mode):
    served, schema = described
    for operation in (each.ok() for each in schema.get_all_operations()):
        if mode.is_negative and not operation.body:
            continue

        @hypothesis.settings(max_examples=EXAMPLES, suppress_health_check=list(hypothesis.HealthCheck))
        @hypothesis.given(operation.as_strategy(mode))
        def send(case):
            reply = case.call(base_url=served.url)
            assert reply.status_code < 500, reply.text

        send()
