from safetensors.numpy import load_file

from tests.server.harness import CHAT, HELLO, NAME

ROUTE = "/api/v1/chat/completions"


def test_a_stream_is_openais(served):
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 8}
    deltas = [chunk["choices"][0]["delta"] for chunk in served.chunks(ROUTE, model=["any"], **body)]
    expected = served.whole(CHAT, **body)["choices"][0]["message"]["content"]
    assert "".join(delta.get("content") or "" for delta in deltas) == expected


def test_an_error_is_only_text(served):
    reply = served.post(ROUTE)
    assert reply.status_code == 400 and reply.json() == {"error": "messages is missing. Add it to the request's body."}


def test_the_topology_lists_each_layers_tensors_as_they_are_stored(served, tiny_folder):
    topology, stored = served.web.get("/api/v1/topology").json(), load_file(tiny_folder / "model.safetensors")
    layers = [f"model.layers.{number}" for number in range(topology["num_layers"])]
    assert (topology["model_id"], topology["master"]["layers"], topology["workers"]) == (NAME, layers, [])
    listed = {
        f"{layer}.{tensor['short_name']}": (tensor["dtype"], tuple(tensor["shape"]), tensor["size_bytes"])
        for layer in layers
        for tensor in topology["layer_details"][layer]["tensors"]
    }
    assert listed == {name: ("F32", each.shape, each.nbytes) for name, each in stored.items() if ".layers." in name}
    assert topology["layer_size_bytes"] * len(layers) == sum(size for *_, size in listed.values())
