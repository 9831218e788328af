"""The binding in kernels/module.cpp. It checks no sizes, and keeps none of the arrays that it points into alive."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

PANEL_ROWS: int
PAGE_TOKENS: int
MAX_HEAD_SIZE: int
BIAS_MARGIN: int
SHARED_BYTES: int  # Between two ranks.
READ_ALIGNMENT: int
INSTRUCTION_SETS: list[str]  # Those that this processor runs, fastest first.
ENCODINGS: list[tuple[str, int, int]]  # Name, and the columns and bytes of one block.

def head_bytes(kind: CacheType, head_size: int, /) -> int: ...
def fill(machine: Machine, matrix: Matrix, first_row: int, stored: NDArray[np.uint8], /) -> None: ...
def set_codebook(encoding: int, values: NDArray[np.uint8], /) -> None: ...

class Activation(Enum):
    none = 0
    silu = 1
    relu = 2
    gelu = 3
    gelu_tanh = 4
    sigmoid = 5
    clamped_swiglu = 6

class CacheType(Enum):
    float16 = 0
    int8 = 1

class FileFault(OSError): ...

class Overflow:
    """Matrices that stay in their files. Files and readers go by the numbers that adding them returns."""

    def add_file(self, descriptor: int, name: str, /) -> int: ...
    def add_reader(self, ring: NDArray[np.uint8], panels: NDArray[np.uint8], repeats: bool, /) -> int: ...
    def add_matrix(
        self, file: int, offset: int, row_bytes: int, reader: int, encoding: int, rows: int, columns: int, /
    ) -> Matrix: ...
    def link(self, first: Matrix, next: Matrix, /) -> None: ...

class Value:
    def __init__(self, data: NDArray[np.float32], outputs_only: bool, /) -> None: ...

class Matrix:
    def __init__(self, data: NDArray[np.uint8], encoding: int, rows: int, columns: int, /) -> None: ...

class Projection:
    def __init__(
        self,
        matrix: Matrix,
        order: NDArray[np.int32] | None,
        bias: NDArray[np.float32] | None,
        update: Value | None,
        /,
        site: int = ...,
    ) -> None: ...

class Change:
    def __init__(
        self,
        whole: Projection | None,
        first: Projection | None,
        second: Projection | None,
        scales: NDArray[np.float32] | None,
        bias: NDArray[np.float32] | None,
        /,
    ) -> None: ...

class Adapter:
    def __init__(self, sites: Sequence[Change | None], /) -> None: ...

class Product:
    def __init__(
        self,
        projection: Projection,
        gate: Projection | None,
        activation: Activation,
        residual: Value | None,
        out: Value,
        /,
    ) -> None: ...

class Expert:
    def __init__(self, gate: Projection, up: Projection, down: Projection, /) -> None: ...

class LayerCache:
    def __init__(
        self, group: int, kind: CacheType, pages: NDArray[np.uint8], offset: int, kv_heads: int, head_size: int, /
    ) -> None: ...

class RecurrentShape:
    def __init__(self, key_size: int, sharers: int, value_size: int, taps: int, /) -> None: ...
    @property
    def head_bytes(self) -> int: ...

class LayerStates:
    def __init__(
        self, group: int, pages: NDArray[np.uint8], offset: int, key_heads: int, shape: RecurrentShape, /
    ) -> None: ...

class Machine:
    reads_abreast: bool
    def __init__(self, instruction_set: int, threads: int, /) -> None: ...
    def crew(self) -> object: ...
    def touch(self, zeros: NDArray[np.uint8], /) -> None:
        """Has the system provide these pages now, to all threads at once."""

class RankLost(ConnectionError): ...

class Group:
    def __init__(self, rank: int, sockets: Sequence[int], memories: Sequence[int], /) -> None: ...
    def abort(self) -> None: ...
    def lost_rank(self) -> int: ...

class Program:
    def embed(self, table: Projection, by_position: bool, out: Value, /, first: int = 0) -> None: ...
    def keep_outputs(self, x: Value, out: Value, /) -> None: ...
    def take_columns(self, x: Value, first: int, out: Value, /) -> None: ...
    def place_columns(self, x: Value, first: int, out: Value, /) -> None: ...
    def gate(self, x: Value, gate: Value, activation: Activation, out: Value, /) -> None: ...
    def scale_and_add(self, x: Value, scale: float, added: Value | None, out: Value, /) -> None: ...
    def soft_cap(self, x: Value, cap: float, out: Value, /) -> None: ...
    def normalise(
        self,
        x: Value,
        weight: NDArray[np.float32],
        bias: NDArray[np.float32] | None,
        centred: bool,
        epsilon: float,
        out: Value,
        /,
        site: int = ...,
    ) -> None: ...
    def turns(self, frequencies: NDArray[np.float32], scale: float, out: Value, /) -> None: ...
    def rotate(self, x: Value, turns: Value, head_size: int, adjacent: bool, out: Value, /) -> None: ...
    def linear(self, x: Value, products: list[Product], /) -> None: ...
    def experts(
        self,
        x: Value,
        scores: Value,
        experts: list[Expert],
        active: int,
        normalised: bool,
        activation: Activation,
        out: Value,
        /,
        first: int = 0,
        scales: NDArray[np.float32] | None = None,
    ) -> None: ...
    def remember(self, keys: Value, values: Value, cache: LayerCache, /) -> None: ...
    def attend(
        self,
        queries: Value,
        cache: LayerCache,
        window: int,
        scale: float,
        soft_cap: float,
        biases: NDArray[np.float32] | None,
        out: Value,
        /,
        sinks: NDArray[np.float32] | None = None,
    ) -> None: ...
    def recur(
        self,
        inputs: Sequence[Value],
        filters: NDArray[np.float32],
        decay_biases: NDArray[np.float32],
        decay_rates: NDArray[np.float32],
        cache: LayerStates,
        out: Value,
        /,
    ) -> None: ...
    def sum(self, group: Group, number: int, x: Value, residual: Value | None, out: Value, /) -> None: ...
    def gather(
        self, group: Group, number: int, x: Value, widths: Sequence[int], first_only: bool, out: Value | None, /
    ) -> None: ...
    def set_interrupted(self, interrupted: bool, /) -> None: ...
    @property
    def seconds(self) -> float: ...
    def run(
        self,
        machine: Machine,
        token_ids: NDArray[np.int32],
        positions: NDArray[np.int32],
        pieces: NDArray[np.int32],
        pages: NDArray[np.int32],
        table_starts: NDArray[np.int32],
        output_rows: NDArray[np.int32],
        /,
        adapters: Sequence[Adapter | None] = (),
    ) -> bool: ...
