"""Loadstone runs and serves language models. The names here are its whole Python interface."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loadstone.engine.adapters import LoRARequest
    from loadstone.engine.llm import LLM
    from loadstone.engine.outputs import CompletionOutput, Logprob, RequestOutput
    from loadstone.errors import CheckpointError, LoadstoneError
    from loadstone.sampling.params import SamplingParams
    from loadstone.sampling.structured import GuidedDecodingParams, StructuredOutputsParams
    from loadstone.text import load_tokenizer

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "GuidedDecodingParams",
    "LoRARequest",
    "LoadstoneError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "load_tokenizer",
]

# Each is imported on first use, so that the command can show its help, and catch Ctrl-C, at once.
_HOMES = {
    "LLM": "engine.llm",
    "CheckpointError": "errors",
    "CompletionOutput": "engine.outputs",
    "GuidedDecodingParams": "sampling.structured",
    "LoRARequest": "engine.adapters",
    "LoadstoneError": "errors",
    "Logprob": "engine.outputs",
    "RequestOutput": "engine.outputs",
    "SamplingParams": "sampling.params",
    "StructuredOutputsParams": "sampling.structured",
    "load_tokenizer": "text",
}

if not TYPE_CHECKING:  # To a type checker, this would make every misspelt name valid.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'loadstone' has no attribute {name!r}")
        return getattr(importlib.import_module(f"loadstone.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
