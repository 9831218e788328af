"""Peak memory of loading a random model from each container and answering once. Linux only."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import torch
import transformers

from tests import tiny
from tests.checkpoint.quantised import exports
from tests.checkpoint.quantised.test_models import save
from tests.checkpoint.writers import write_gguf

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "vocab_size": 8192}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
# getrusage would count the memory of this process too, from before the exec.
PROGRAM = """
import sys, loadstone
loadstone.LLM(sys.argv[1], backend="native").generate("Why is the sky blue?")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def split_gguf(net: torch.nn.Module, folder: Path) -> None:
    whole = folder / "whole.gguf"
    subprocess.check_output([sys.executable, "-m", "loadstone", "convert", tiny.save_folder(net, folder / "hf"), whole])
    reader = gguf.GGUFReader(whole)

    def describe(writer: gguf.GGUFWriter) -> None:
        for key, field in reader.fields.items():
            if not key.startswith("GGUF.") and key != "general.architecture":
                writer.add_key_value(key, field.contents(), *field.types)

    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    write_gguf(folder / "model.gguf", tensors, describe, split_max_tensors=80)
    whole.unlink()


CONTAINERS: dict[str, Callable[[torch.nn.Module, Path], object]] = {
    "safetensors": tiny.save_folder,
    "PyTorch, zip": tiny.save_pickle,
    "PyTorch, older": partial(tiny.save_pickle, _use_new_zipfile_serialization=False),
    "GGUF in three parts": split_gguf,
    "GPTQ, 4 bits, activation order": partial(
        save, settings={"quant_method": "gptq", "desc_act": True}, export=partial(exports.gptq, shuffled=True)
    ),
    "AWQ": partial(save, settings={"quant_method": "awq"}, export=exports.awq),
    "FP8 in blocks": partial(save, settings={"quant_method": "fp8"}, export=partial(exports.float8, block=(128, 128))),
}


def main() -> None:
    transformers.logging.disable_progress_bar()
    net = tiny.network("llama", **SIZES).bfloat16()
    print("| container | weights, MB | peak, MB |\n|---|---|---|")
    for name, write in CONTAINERS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(net, Path(folder))
            files = sorted(file for file in Path(folder).iterdir() if file.suffix in (".safetensors", ".bin", ".gguf"))
            model = files[0] if files[0].suffix == ".gguf" else folder
            peak = 1024 * int(subprocess.check_output([sys.executable, "-c", PROGRAM, model]))
            print(f"| {name} | {sum(file.stat().st_size for file in files) / 1e6:.0f} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
