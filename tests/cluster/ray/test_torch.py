"""Workers on torch in processes of their own, and Ray's count of GPUs."""

import os
import signal

import numpy as np

from loadstone.cluster.ray.orders import OwnNode
from tests.cluster.namespaces import wait_until
from tests.cluster.ray.program import PRELUDE, ROOT, Program

GENERATE = """
import os, signal, sys
from loadstone import LLM, SamplingParams

def load(**settings):
    return LLM({folder!r}, threads=1, kv_cache_memory_bytes=8 << 20, **settings)

def generate(llm):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    outputs = [result.outputs[0] for result in llm.generate(["Once upon a time", "1 2 3"], params)]
    return [(*output.token_ids, output.cumulative_logprob) for output in outputs]

def processes(llm):
    return [worker.process_id for worker in llm._engine.fleet.status()]
"""
COUNTED = """
from loadstone.cluster.ray.inside import node
from loadstone.cluster.ray.orders import OwnNode

orders = OwnNode(address={address!r}, port=6379, cores=2, token={token!r})
usual = node.RayParams
node.RayParams = lambda **given: usual(**given | dict(num_gpus=3))
head = node.start(orders, os.environ["HOME"])
"""


def test_ranks_on_torch_with_prefill_apart_stay_on_loopback_and_outlive_a_rank(network, home, tiny_folder):
    host = network.host()
    host.drop_default_route()
    program = Program(host, home, prelude=GENERATE.format(folder=str(tiny_folder)))
    expected = program.get("generate(load())")
    program.do("llm = load(backend='torch', device='cpu', prefill_workers=1, decode_tensor_parallel_size=2)")
    np.testing.assert_allclose(program.get("generate(llm)"), expected, atol=0.02)
    assert host.listening() == {"127.0.0.1"} and not program.get("'torch' in sys.modules")

    *kept, killed = program.get("processes(llm)")
    os.kill(killed, signal.SIGKILL)
    np.testing.assert_allclose(program.get("generate(llm)"), expected, atol=0.02)
    assert program.get("processes(llm)")[:2] == kept
    assert program.end() == 0
    assert (host.processes(), host.unroutable()) == ({}, 0)
    assert "Traceback" not in program.errors.read_text()


def test_a_private_ray_leaves_gpus_in_sight_and_a_guest_holds_those_that_it_is_given(network, home):
    host, token = network.host(), "0123456789abcdef" * 4
    host.drop_default_route()
    quiet = OwnNode(address=host.address, cores=2, token=token).environment()
    quiet = {name: value for name, value in quiet.items() if name.startswith("RAY_")}
    cards = {"CUDA_VISIBLE_DEVICES": "4,6,7", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    owner = Program(
        host, home, PRELUDE + COUNTED.format(address=host.address, token=token), PYTHONPATH=str(ROOT), **quiet, **cards
    )
    guest = Program(host, home, PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="5", **quiet)
    guest.do("own = hosts_for(ray_address='local'); worker = own.start(own.nodes()[0], Guinea, gpus=1)")
    assert guest.get("worker.call('run', os.getenv, 'CUDA_VISIBLE_DEVICES').result()") == "5"
    guest.do("own.close()")

    def free():
        guest.do(f"late = hosts_for(ray_address={host.address!r}); [seen] = late.nodes(); late.close()")
        return guest.get("seen.free_gpus, seen.cores")

    guest.do(f"hosts = hosts_for(ray_address={host.address!r}); [box] = hosts.nodes()")
    guest.do("workers = [hosts.start(box, Guinea, gpus=1) for _ in range(2)]")
    seen = guest.get("[each.call('run', os.getenv, 'CUDA_VISIBLE_DEVICES').result() for each in workers]")
    assert guest.get("box.free_gpus") == 3 and len(set(seen)) == 2 and set(seen) < {"4", "6", "7"}
    wait_until(lambda: free() == (1, 2))
    guest.do("hosts.close()")
    wait_until(lambda: free() == (3, 2))
    owner.do("head.kill_all_processes(check_alive=False)")
    assert [guest.end(), owner.end(), host.unroutable()] == [0, 0, 0]
