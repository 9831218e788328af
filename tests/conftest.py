import gc
import os
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from tests.gpu.hardware import ON_GPU

# Or huggingface_hub calls the hub whenever it builds a header, also for a client of a server on loopback.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, and torch's idle threads spin.
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported, which torch may do.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or a machine's GPU would be chosen in place of the native back end.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whatever source is imported, so any edit, or order of tests, gave new examples.
mock.patch.object(providers, "_get_local_constants", providers.Constants).start()


@pytest.fixture(scope="module", autouse=True)
def few_objects_to_collect():
    """Loading onto a device collects garbage, which takes a second among all that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_net():
    from tests import tiny  # Brings torch, which most test files do without.

    return tiny.network("qwen2")


@pytest.fixture(scope="session")
def tiny_folder(tiny_net, tmp_path_factory):
    from tests import tiny

    return tiny.save_folder(tiny_net, tmp_path_factory.mktemp("tiny"))
