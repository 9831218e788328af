import anthropic
import pytest

from loadstone.server.agents.objects import note
from tests.server.agents.talk import CONTEXT, TEMPLATE
from tests.server.harness import serving


@pytest.fixture(scope="package")
def served(tiny_folder):
    with serving(tiny_folder, chat_template=TEMPLATE, max_model_len=CONTEXT) as served:
        yield served


@pytest.fixture(scope="package")
def claude(served):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0, http_client=direct) as client:
        yield client


@pytest.fixture
def prompts(served, monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen, submit = [], served.engine.submit

    def noting(requests, *rest, **options):
        seen.extend(request.prompt.text for request in requests)
        return submit(requests, *rest, **options)

    monkeypatch.setattr(served.engine, "submit", noting)
    return seen


@pytest.fixture(autouse=True)
def nothing_is_noted_yet():
    note.cache_clear()
