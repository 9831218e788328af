"""What layers need of earlier ones beside the hidden states, where a cut by layer comes between them."""

from dataclasses import replace

from loadstone.model.spec import Attention, Block, Layer, ModelSpec, Sharing
from loadstone.model.stage import LAYER_INPUTS, Carried


def carried_into(spec: ModelSpec, layer: int) -> Carried:
    """From the decoder's layers before this one."""
    if not 0 < layer < len(spec.layers):
        return ()
    lent, borrowed = _sharers(spec.layers[:layer]), _sharers(spec.layers[layer:])
    inputs = spec.embedding.layer_inputs
    of_lenders = ((name, attention.key.weight.shape[1]) for name, attention in lent.items() if name in borrowed)
    return *([(LAYER_INPUTS, inputs.embedding.table.shape[1])] if inputs else []), *of_lenders


def without_lenders(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """Where a lender is in an earlier stage, the first to borrow fills this stage's own copy of its cache."""
    seen: set[str] = set()

    def placed(block: Block) -> Block:
        if not (isinstance(body := block.body, Attention) and (sharing := body.sharing)) or sharing.name in seen:
            return block
        seen.add(sharing.name)
        if sharing.role == "lends":
            return block
        return replace(block, body=replace(body, sharing=Sharing(sharing.name, "recomputes")))

    return tuple(tuple(map(placed, layer)) for layer in layers)


def _sharers(layers: tuple[Layer, ...]) -> dict[str, Attention]:
    bodies = (block.body for layer in layers for block in layer)
    return {body.sharing.name: body for body in bodies if isinstance(body, Attention) and body.sharing}
