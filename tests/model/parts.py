"""A model in parts, which run in this process: stages one after another, and their ranks in threads."""

import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from loadstone.backends.native import LOGITS, Machine, NativeModel
from loadstone.backends.native.collectives import Collectives
from loadstone.checkpoint import open_checkpoint
from loadstone.families import describe
from loadstone.model.binding import bind
from loadstone.model.cutting import cut
from loadstone.model.regions import routes
from loadstone.model.share import Share, layer_count
from loadstone.model.step import Piece, Step, StepLimits, pages_for

PAGES, LIMITS = 12, StepLimits(tokens=96, outputs=48, encoder_tokens=96)
# In parts of the logits' spread. Another order of sums can tip the rounding of a 16-bit key or an 8-bit activation,
# which all later tokens then see. Most lone tokens escape that, and so show that the blocks are the same.
FLOATS, ROUNDED, LONE = 0.004, 0.1, 1e-4


@dataclass
class Model:
    spec: object
    tensors: dict
    adapter_base: object = None

    @classmethod
    def at(cls, path):
        described = describe(open_checkpoint(path))
        assert not described.problems
        return cls(described.spec, bind(described.spec, described.checkpoint), described.adapter_base)

    def whole(self):
        return NativeModel(self.spec, self.tensors, Machine(1), PAGES, LIMITS)

    def parts(self, cuts=(), ranks=1):
        """`cuts` are the first layers of the later stages. `ranks` is for all stages, or for each."""
        stages = [range(*ends) for ends in itertools.pairwise([0, *cuts, layer_count(self.spec)])]
        counts = [ranks] * len(stages) if isinstance(ranks, int) else ranks
        return [
            [cut(self.spec, self.tensors, Share(layers, rank, count)) for rank in range(count)]
            for layers, count in zip(stages, counts, strict=True)
        ]

    def spread(self, cuts=(), ranks=1):
        return Spread(self.spec, self.parts(cuts, ranks))


def assert_close(got, expected, tolerance):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * expected.std(), equal_nan=False)


def together(work, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        return list(pool.map(work, *arguments))


def load_ranks(parts):
    peers = [{} for _ in parts]
    for low, high in itertools.combinations(range(len(parts)), 2):
        peers[low][high], peers[high][low] = socket.socketpair()
    groups = together(Collectives, range(len(parts)), peers) if len(parts) > 1 else [None]
    return [
        (part, NativeModel(part.spec, part.tensors, Machine(1), PAGES, LIMITS, collectives=group), group)
        for part, group in zip(parts, groups, strict=True)
    ]


class Spread:
    """Stands for a whole NativeModel."""

    def __init__(self, spec, stages):
        self._spec, self._stages = spec, list(map(load_ranks, stages))
        self.workers = [(part, model) for stage in self._stages for part, model, _ in stage]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for group in filter(None, (group for stage in self._stages for _, _, group in stage)):
            group.abort()

    def run(self, step):
        def run_rank(worker, taken):
            try:
                return worker[1].run_stage(step, taken)
            except Exception:
                self.__exit__()  # Or the others would wait for it.
                raise

        given = {}
        for stage in self._stages:
            given, *others = together(run_rank, stage, [given] * len(stage))
            for other in others:
                np.testing.assert_equal(other, {} if LOGITS in given else given)
        return given[LOGITS]

    def add_adapter(self, number, changes):
        for part, model in self.workers:
            model.add_adapter(number, part.adapted(changes))

    def pull(self, source, pages, into):
        shares = [part.share for part, _ in source.workers]
        for part, model in self.workers:
            for index, region in routes(self._spec, shares, part.share):
                model.import_pages(region, into, source.workers[index][1].export_pages(region, pages))


def piece(spec, seed, start, end, outputs=1, first_page=0, adapter=0, is_long=False):
    """Of a sequence that has four pages in each group. An encoder reads 33 + `seed` tokens for it."""
    encoded = 33 + seed if spec.encoder else 0
    lengths = (encoded if group.of_encoder else end for group in spec.cache_groups)
    tables = tuple(tuple(range(first_page, first_page + pages_for(length))) for length in lengths)
    return Piece(tokens(spec, seed)[start:end], start, tables, outputs, encoded, is_long, adapter)


def tokens(spec, seed):
    return (0, spec.vocab_size - 1, *np.random.default_rng(seed).integers(spec.vocab_size, size=126).tolist())


def step(spec, *pieces):
    starting = (each for each in pieces if each.encoded and not each.start)
    encodings = (
        Piece(tokens(spec, each.encoded)[: each.encoded], 0, each.page_tables, 0, each.encoded, adapter=each.adapter)
        for each in starting
    )
    return Step(pieces, tuple(encodings))


def logits(model, spec, adapter=0):
    """Two sequences in chunks, one of which needs no logits, and then token by token. The first uses the adapter."""
    first, second = {"adapter": adapter}, {"first_page": 4, "is_long": spec.long_after is not None}
    batches = [
        [piece(spec, 0, 0, 20, 0, **first)],
        [piece(spec, 0, 20, 45, 25, **first), piece(spec, 1, 0, 31, 5, **second)],
        [piece(spec, 1, 31, 32, **second), piece(spec, 0, 45, 46, **first)],
        [piece(spec, 1, 32, 33, **second)],
    ]
    return np.concatenate([model.run(step(spec, *pieces)).copy() for pieces in batches])
