import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_net():
    from tests import tiny  # Brings torch, which most test files do without.

    return tiny.network("qwen2")


@pytest.fixture(scope="session")
def tiny_folder(tiny_net, tmp_path_factory):
    from tests import tiny

    return tiny.save_folder(tiny_net, tmp_path_factory.mktemp("tiny"))
