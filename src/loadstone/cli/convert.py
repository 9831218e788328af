"""`loadstone convert`."""

import signal
import sys
from collections.abc import Sequence

from loadstone.checkpoint.quantising.mixes import MIXES
from loadstone.cli.command import Command, Flag, Operand, given_among
from loadstone.cli.console import loading_progress, note, show_log
from loadstone.cli.engine_flags import ENGINE_SECTIONS, engine_settings
from loadstone.cli.flags import parse
from loadstone.cli.values import byte_count
from loadstone.convert import ConvertSettings, convert

_OUTPUT_FLAGS = [
    Flag("--type", "TYPE", f"one of {', '.join(MIXES)} (default: the one that ends OUT's name, or else as stored)"),
    Flag("--max-shard-size", "SIZE", "the most for one safetensors file, such as 2G (default: 5g)", byte_count),
    Flag("--overwrite", None, "replace an output that exists, unless it is an input (default: no)"),
]
_SHARED = ("tokenizer", "revision", "download_dir", "hf_overrides", "chat_template", "threads", "trust_remote_code")

CONVERT = Command(
    name="convert",
    description="Writes a model as safetensors or GGUF.",
    operands=[
        Operand("model", "a folder, a file, a pattern of files or a hub id", many=True),
        Operand("out", "a folder for safetensors, or a file whose name ends in .gguf"),
    ],
    sections={
        "output": _OUTPUT_FLAGS,
        "model": [flag for section in ENGINE_SECTIONS.values() for flag in section if flag.key in _SHARED],
    },
    examples=[
        "loadstone convert HuggingFaceTB/SmolLM2-360M-Instruct smol.gguf --type Q4_K_M",
        "loadstone convert ./my-lora ./merged --type BF16",
        "loadstone convert ./old/pytorch_model-*.bin ./new",
    ],
)


def main(words: Sequence[str]) -> None:
    given = parse(CONVERT, words)
    (model, *other_files), out = given["model"], given["out"]
    source = engine_settings(given | {"model": model})
    show_log()
    source.log_those_without_effect()
    for number in (signal.SIGTERM, signal.SIGHUP):  # As for Ctrl-C, the partial output is removed on the way out.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    with loading_progress() as progress:
        written = convert(ConvertSettings(source, out, other_files, **given_among(_OUTPUT_FLAGS, given)), progress)
    types = ", ".join(f"{count} {encoding}" for encoding, count in written.tensor_types.most_common())
    note(f"Wrote {out}: {written.nbytes / 1e6:,.1f} MB, with these tensors: {types}.")
