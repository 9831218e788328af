"""Loadstone runs and serves language models. The names here are its whole Python interface."""

from loadstone.engine.llm import LLM
from loadstone.engine.outputs import CompletionOutput, Logprob, RequestOutput
from loadstone.errors import CheckpointError, LoadstoneError
from loadstone.sampling.params import SamplingParams
from loadstone.text import load_tokenizer

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "LoadstoneError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "load_tokenizer",
]
