"""Where the layers run, in cake's shape, with the memory and time of each stage beside it."""

import socket
import sys

import psutil

from loadstone.cluster.hosts import Chip, Node
from loadstone.cluster.placement import WorkerStatus
from loadstone.cluster.placing.pinning import node_of
from loadstone.cluster.placing.topology import ranges_of
from loadstone.diagnosis.layers import StoredTensor
from loadstone.server.service import Service
from loadstone.server.wire import Json


def topology(service: Service) -> Json:
    details = {name: _layer_details(name, tensors) for name, tensors in service.layers.items()}
    names, fleet = list(details), service.engine.fleet
    workers, nodes = fleet.status(), fleet.nodes()

    def layers_on(*nodes: Node) -> list[str]:
        held = {layer for each in workers if each.post.node.machine in nodes for layer in each.post.share.layers}
        return [names[layer] for layer in sorted(held)]

    def gpus_on(*nodes: Node) -> list[Chip]:
        return list(
            dict.fromkeys(it.post.node.gpu for it in workers if it.post.node.gpu and it.post.node.machine in nodes)
        )

    def cake_worker(node: Node) -> Json:
        described = (entry.description for entry in service.topology if node_of(entry, nodes) == node)
        systems = (each.system for each in workers if each.post.node.machine == node)
        named = {"name": node.name, "host": node.address, "hostname": node.name, "os": _os(next(systems, ""))}
        return {
            **named,
            "description": next(described, None) or None,
            "layers": layers_on(node),
            **_hardware(gpus_on(node)),
        }

    here = [node for node in nodes if node.is_local]
    return {
        "model": service.report.family,
        "model_id": service.model_name,
        "dtype": next(iter(service.report.tensor_types or ()), None),
        "num_layers": len(details),
        "memory_bytes": psutil.Process().memory_info().rss,
        "layer_size_bytes": sum(layer["total_bytes"] for layer in details.values()) // max(1, len(details)),
        "master": {
            "layers": layers_on(*here) if service.is_spread else names,
            "hostname": socket.gethostname(),
            "os": _os(sys.platform),
            **_hardware(gpus_on(*here)),
        },
        "workers": [cake_worker(node) for node in nodes if not node.is_local],
        "layer_details": details,
        **_stages(service, workers),
    }


def nodes_and_stages(service: Service) -> Json:
    """For the web page. A node that is not answering may still have workers that do."""
    fleet = service.engine.fleet
    workers = fleet.status()
    nodes = {node.name: node for node in (*(each.post.node.machine for each in workers), *fleet.nodes())}
    listed = [{"name": node.name, "address": node.address, "cores": node.cores} for node in nodes.values()]
    return {"nodes": listed, **_stages(service, workers)}


def _stages(service: Service, workers: list[WorkerStatus]) -> Json:
    names, outage = list(service.layers), service.engine.fleet.outage
    return {"stages": [_stage(each, names) for each in workers], "outage": outage and str(outage)}


def _stage(worker: WorkerStatus, names: list[str]) -> Json:
    post, share, chip = worker.post, worker.post.share, worker.post.node.chip
    return {
        "node": post.node.name,
        "role": worker.role,
        "copy": worker.lane,
        "stage": worker.stage,
        "rank": share.rank,
        "ranks": share.ranks,
        "layers": ranges_of([names[layer] for layer in share.layers]),
        "backend": "torch" if chip else "native",
        "device": chip.place if chip else "cpu",
        "gpu": chip.name if chip and chip.is_gpu else None,
        "threads": post.threads,
        "process_id": worker.process_id,
        "weight_bytes": worker.weight_bytes,
        "memory_bytes": worker.resident_bytes,
        "steps": worker.steps,
        "busy_seconds": worker.busy_seconds,
        "step_seconds": worker.step_seconds,
    }


def _os(platform: str) -> str:
    return "macos" if platform == "darwin" else platform


def _hardware(gpus: list[Chip]) -> Json:
    """Of those that hold layers."""
    device = gpus[0].place.partition(":")[0] if gpus else "cpu"
    backend = {"cpu": "CPU", "cuda": "CUDA", "mps": "Metal"}[device]
    return {"device": device, "backend": backend, "vram_bytes": sum(gpu.memory for gpu in gpus), "tflops": 0.0}


def _layer_details(layer: str, tensors: list[StoredTensor]) -> Json:
    listed = [
        {"name": name, "short_name": name.removeprefix(f"{layer}."), "dtype": kind, "shape": shape, "size_bytes": size}
        for name, kind, shape, size in tensors
    ]
    return {"total_bytes": sum(tensor.nbytes for tensor in tensors), "tensors": listed}
