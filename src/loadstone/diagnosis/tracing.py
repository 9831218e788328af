"""Our own pass: the text in chunks, as a prompt is read, and its last tokens singly, as an answer is written."""

from collections import defaultdict
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from loadstone.backends import native
from loadstone.diagnosis.passes import Inputs, Pass, Rows
from loadstone.engine.inspection import Audited
from loadstone.model.step import Piece, Step, StepLimits, pages_for
from loadstone.progress import Progress

if TYPE_CHECKING:
    from loadstone.backends.torch.device import Device
    from loadstone.diagnosis.device_tracing import TracedOnDevice

_CHUNK_TOKENS = 128
_SINGLE_TOKENS = 8


def trace(model: Audited, inputs: Inputs, where: "native.Machine | Device", progress: Progress) -> Pass:
    spec, length, encoded = model.spec, len(inputs.token_ids), len(inputs.encoder_ids)
    limits = StepLimits(_CHUNK_TOKENS, _CHUNK_TOKENS, encoded)
    loaded: native.NativeModel | TracedOnDevice
    if isinstance(where, native.Machine):
        loaded = native.NativeModel(spec, model.tensors, where, pages_for(length), limits, progress, traced=True)
    else:
        from loadstone.diagnosis import device_tracing

        loaded = device_tracing.TracedOnDevice(model, where, pages_for(length), limits, progress)
    is_long = spec.long_after is not None and length > spec.long_after

    def tables(end: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(range(pages_for(encoded if group.of_encoder else end))) for group in spec.cache_groups)

    states: defaultdict[str, list[Rows]] = defaultdict(list)
    logits = []
    singles = max(1, length - _SINGLE_TOKENS)
    for start, end in pairwise([*range(0, singles, _CHUNK_TOKENS), *range(singles, length + 1)]):
        outputs = max(0, end - max(start, length - inputs.kept))
        piece = Piece(inputs.token_ids[start:end], start, tables(end), outputs, encoded, is_long)
        encodings = (Piece(inputs.encoder_ids, 0, tables(0), 0, encoded),) if encoded and not start else ()
        rows = loaded.run(Step((piece,), encodings))
        assert rows is not None  # Nothing interrupts it.
        logits.append(rows.copy())
        for place, values in loaded.trace().items():
            wanted = (inputs.kept if encodings else 0) if place.startswith("encoder") else outputs
            states[place].append(values[len(values) - wanted :].copy())
    return Pass({place: np.concatenate(parts) for place, parts in states.items()}, np.concatenate(logits))
