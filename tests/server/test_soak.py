from bench.soak import soak
from tests.server.harness import serving


def test_a_short_soak_with_preemption(tiny_folder):
    with serving(tiny_folder, max_model_len=1024, kv_cache_memory_bytes=300_000) as served:
        outcome = soak(served.url, requests=200, distinct=40, clients=24, tell=lambda _: None)
    assert (outcome.faults, outcome.valid, outcome.cache_held) == ([], 160, 0)
    assert outcome.preemptions
