"""A model as transformers and PEFT run it, in float32. They are told to run none of the checkpoint's code."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers

from loadstone.checkpoint import Checkpoint, printable, read_json
from loadstone.diagnosis.passes import Inputs, Pass, Rows
from loadstone.errors import LoadstoneError

# transformers is loosely typed, and its automatic classes not at all.
_library: Any = transformers


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with _explained(checkpoint, "load the tokenizer of"):
        file = {"gguf_file": checkpoint.path.name} if checkpoint.layout == "gguf" else {}
        folder = checkpoint.path.parent if file else checkpoint.path
        tokenizer = _library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **file)
        if own := checkpoint.template_folder:  # An adapter's, which it brings without a vocabulary.
            if (path := own / "chat_template.jinja").is_file():
                tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
            else:
                tokenizer.chat_template = read_json(own / "tokenizer_config.json", checkpoint.name).get("chat_template")
        return tokenizer


class Reference:
    def __init__(self, checkpoint: Checkpoint, *, overridden: bool, vocab_size: int) -> None:
        """With `overridden`, transformers gets the checkpoint's settings as they now are, not as they are stored."""
        self._checkpoint = checkpoint
        with _explained(checkpoint, "load"):
            self.network = _load_base(checkpoint, overridden)
            if checkpoint.adapter:
                _add_adapter(self.network, checkpoint, vocab_size)

    def run(self, inputs: Inputs) -> Pass:
        network, states = self.network, dict[str, Rows]()
        with _explained(self._checkpoint, "run"), torch.no_grad(), contextlib.ExitStack() as hooks:
            token_ids = torch.tensor([inputs.token_ids])
            if not inputs.encoder_ids:
                _record(network.get_decoder(), "", inputs.kept, states, hooks)
                result = network(token_ids, use_cache=False, logits_to_keep=inputs.kept)
            else:
                if (start := network.generation_config.decoder_start_token_id) is not None:
                    token_ids[0, 0] = start
                _record(network.get_encoder(), "encoder ", inputs.kept, states, hooks)
                _record(network.get_decoder(), "", inputs.kept, states, hooks)
                result = network(torch.tensor([inputs.encoder_ids]), decoder_input_ids=token_ids, use_cache=False)
        return Pass(states, result.logits[0, -inputs.kept :].numpy().copy())


def _load_base(checkpoint: Checkpoint, overridden: bool) -> Any:
    is_gguf, first = checkpoint.layout == "gguf", checkpoint.files[0]
    options: dict[str, Any] = {"trust_remote_code": False, **({"gguf_file": first.name} if is_gguf else {})}
    if overridden:
        config = _library.AutoConfig.for_model(**checkpoint.settings)
    else:
        config = _library.AutoConfig.from_pretrained(first.parent, **options)
    if is_gguf:
        options["quantization_config"] = _library.GgufConfig(dequantize=True)
    elif (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        options["quantization_config"] = _library.Mxfp4Config(dequantize=True)  # Or it fetches kernels from the hub.
    kind = _library.AutoModelForSeq2SeqLM if config.is_encoder_decoder else _library.AutoModelForCausalLM
    network, report = kind.from_pretrained(
        first.parent,
        config=config,
        dtype=torch.float32,
        weights_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        # Other implementations drop soft caps, and a config can name one that is code on the hub.
        attn_implementation="eager",
        experts_implementation="eager",
        **options,
    )
    if missing := sorted(name for name in report["missing_keys"] if "vision" not in name and "multi_modal" not in name):
        raise ValueError(f"it does not find {missing[0]}, and would draw it at random")
    if misfits := sorted(report["mismatched_keys"]):
        raise ValueError(f"it expects another shape for {misfits[0][0]}")
    return network.float().eval()


def _add_adapter(network: Any, checkpoint: Checkpoint, vocab_size: int) -> None:
    """PEFT changes the network in place."""
    folder = str(checkpoint.files[-1].parent)
    config: Any = peft.PeftConfig.from_pretrained(folder)
    config.megatron_config = None  # With it, PEFT imports whichever module the file names.
    if network.get_input_embeddings().num_embeddings != vocab_size:
        network.resize_token_embeddings(vocab_size, mean_resizing=False)
    peft.PeftModel.from_pretrained(network, folder, config=config).eval()


def _record(stack: Any, name: str, kept: int, states: dict[str, Rows], hooks: contextlib.ExitStack) -> None:
    """Hooks, since the last of `output_hidden_states` has already been through the final norm."""
    layers = next(child for child in stack.children() if isinstance(child, torch.nn.ModuleList))
    embedding, names = f"{name}embedding", [f"{name}layer {index}" for index in range(len(layers))]

    def keep(stage: str, values: Any) -> None:
        states[stage] = (values[0] if isinstance(values, tuple) else values)[0, -kept:].numpy().copy()

    hooks.enter_context(layers[0].register_forward_pre_hook(lambda _, given: keep(embedding, given)))
    for stage, layer in zip(names, layers, strict=True):
        hooks.enter_context(layer.register_forward_hook(lambda _, given, made, stage=stage: keep(stage, made)))


@contextlib.contextmanager
def _explained(checkpoint: Checkpoint, action: str) -> Iterator[None]:
    _library.logging.set_verbosity_error()
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Warnings, and progress bars that no setting turns off.
            yield
    except Exception as error:  # What transformers cannot do, it reports with errors of every kind.
        raise LoadstoneError(
            f"The model is not verified, as transformers cannot {action} {checkpoint.name} "
            f"({type(error).__name__}: {printable(' '.join(str(error).split()), 400)}).\n"
            "Name the unquantised original, as a Hugging Face folder or a hub id, with --reference."
        ) from error
