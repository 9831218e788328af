"""What is lacking on a node, when no placement fits."""

from loadstone.checkpoint import printable
from loadstone.cluster.placing.placer import Offer
from loadstone.engine.capacity import Needs, size
from loadstone.engine.demand import Demand
from loadstone.errors import Problem


def shortage_on(offer: Offer, needs: Needs, context: int, demand: Demand, is_pinned: bool) -> Problem:
    settings, gpu = demand.settings, offer.node.gpu
    name, cache, budget = printable(offer.node.label), needs.cache(context), settings.kv_cache_memory_bytes
    if budget is not None and cache > budget:
        cause = f"{name} needs {cache} bytes of cache for {context} tokens, but kv_cache_memory_bytes is {budget}."
        return Problem(cause, f"Raise it. It is for {'each GPU' if gpu else 'all the workers of a node together'}.")

    cause = (
        f"{name} needs {size(needs.weights)} of memory for weights, {size(needs.working)} to work in and "
        f"{size(budget or cache)} of cache, but {size(demand.usable(offer))} is available"
    )
    fixes = ["Lower kv_cache_memory_bytes."] * bool(budget) + [
        f"Give it fewer layers{', or device: cpu,' * bool(gpu)} in the topology."
    ] * is_pinned
    if gpu:
        cause += (
            f": {size(offer.memory)} of its {size(gpu.memory)} is free, and gpu_memory_utilization is "
            f"{settings.gpu_memory_utilization:g}"
        )
        fixes.append("Raise that, add a GPU, or use a more strongly quantised model or --device cpu.")
    else:
        fixes.append("Add a node, free some memory, or use a more strongly quantised GGUF of this model.")
    return Problem(f"{cause}.", " ".join(fixes))


def beyond_the_ceiling(on_cpus: int, ceiling_gb: float) -> Problem:
    cause = (
        f"The GPUs leave {size(on_cpus)} of weights to CPUs, but cpu_offload_gb lets only {ceiling_gb:g} GiB run there."
    )
    return Problem(cause, "Raise it or leave it out, add a GPU, or use a more strongly quantised model.")
