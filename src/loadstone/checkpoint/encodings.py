"""How many bytes each encoding takes. Importing `gguf` for this would slow every start."""

from typing import NamedTuple


class Block(NamedTuple):
    """The shortest run of values that takes a whole number of bytes."""

    values: int
    nbytes: int


GGUF_TYPES = {
    0: ("F32", Block(1, 4)),
    1: ("F16", Block(1, 2)),
    2: ("Q4_0", Block(32, 18)),
    3: ("Q4_1", Block(32, 20)),
    6: ("Q5_0", Block(32, 22)),
    7: ("Q5_1", Block(32, 24)),
    8: ("Q8_0", Block(32, 34)),
    9: ("Q8_1", Block(32, 40)),
    10: ("Q2_K", Block(256, 84)),
    11: ("Q3_K", Block(256, 110)),
    12: ("Q4_K", Block(256, 144)),
    13: ("Q5_K", Block(256, 176)),
    14: ("Q6_K", Block(256, 210)),
    15: ("Q8_K", Block(256, 292)),
    16: ("IQ2_XXS", Block(256, 66)),
    17: ("IQ2_XS", Block(256, 74)),
    18: ("IQ3_XXS", Block(256, 98)),
    19: ("IQ1_S", Block(256, 50)),
    20: ("IQ4_NL", Block(32, 18)),
    21: ("IQ3_S", Block(256, 110)),
    22: ("IQ2_S", Block(256, 82)),
    23: ("IQ4_XS", Block(256, 136)),
    24: ("I8", Block(1, 1)),
    25: ("I16", Block(1, 2)),
    26: ("I32", Block(1, 4)),
    27: ("I64", Block(1, 8)),
    28: ("F64", Block(1, 8)),
    29: ("IQ1_M", Block(256, 56)),
    30: ("BF16", Block(1, 2)),
    34: ("TQ1_0", Block(256, 54)),
    35: ("TQ2_0", Block(256, 66)),
    39: ("MXFP4", Block(32, 17)),
    40: ("NVFP4", Block(64, 36)),
    41: ("Q1_0", Block(128, 18)),
}

SAFETENSORS_TYPES = {
    "F4": Block(2, 1),
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], Block(4, 3)),
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], Block(1, 1)),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], Block(1, 2)),
    **dict.fromkeys(["U32", "I32", "F32"], Block(1, 4)),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], Block(1, 8)),
}

FLOATS = ("F32", "F16", "BF16")
UNQUANTISED = ("F64", *FLOATS)

GROUPS = (16, 32, 64, 128)
WIDTHS = (2, 3, 4, 8)
SCALE_TYPES = {"F16": 2, "BF16": 2, "F32": 4}
FLOAT8_TYPES = ("F8_E4M3", "F8_E5M2")

_GROUPED = {
    f"INT{bits}_G{group}_{scale}": (group, (group * bits // 8, scale_bytes, 1))
    for bits in WIDTHS
    for group in GROUPS
    for scale, scale_bytes in SCALE_TYPES.items()
} | {f"{code}_G{group}_F32": (group, (group, 4, 0)) for code in FLOAT8_TYPES for group in GROUPS}

GROUPED_SECTIONS = {name: sections for name, (_, sections) in _GROUPED.items()}
"""A row holds all its groups' codes, then their scales, then their zeros. These are one group's bytes in each."""

GROUPED_TYPES = {name: Block(group, sum(sections)) for name, (group, sections) in _GROUPED.items()}
"""Our own, for what `quantised` joins: the type of the codes, the columns to a scale, and the type of the scales."""

BLOCKS = dict(GGUF_TYPES.values()) | SAFETENSORS_TYPES | GROUPED_TYPES
"""By `Tensor.encoding`. A name that both containers have means the same in both."""
