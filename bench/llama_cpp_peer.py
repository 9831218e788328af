"""llama.cpp through its C interface, without sampling or text."""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Sequence

import llama_cpp as c
import numpy as np
from numpy.typing import NDArray

logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)


class Context:
    def __init__(self, handle: c.llama_context_p, vocab_size: int) -> None:
        self._handle, self._vocab_size = handle, vocab_size
        self._position, self._is_recurrent = 0, c.llama_model_is_hybrid(c.llama_get_model(handle))
        self._prompts: Sequence[Sequence[int]] = ()

    def feed(self, rows: Sequence[Sequence[int]], all_logits: bool = False) -> None:
        """Give each sequence the same number of further tokens."""
        length, self._prompts = len(rows[0]), self._prompts if self._position else rows
        batch = c.llama_batch_init(len(rows) * length, 0, 1)
        batch.n_tokens = len(rows) * length
        for index in range(batch.n_tokens):
            sequence, offset = divmod(index, length)
            batch.token[index] = rows[sequence][offset]
            batch.pos[index] = self._position + offset
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = sequence
            batch.logits[index] = all_logits or offset == length - 1
        status = c.llama_decode(self._handle, batch)
        c.llama_synchronize(self._handle)
        c.llama_batch_free(batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        self._position += length

    def rewind(self, position: int) -> None:
        """Forget every sequence's tokens from this position on. A recurrent model must read the others again."""
        memory = c.llama_get_memory(self._handle)
        if position and not self._is_recurrent:
            c.llama_memory_seq_rm(memory, -1, position, -1)
            self._position = position
        elif position != self._position:
            c.llama_memory_clear(memory, True)
            self._position = 0
            if position:
                self.feed([row[:position] for row in self._prompts])

    def logits(self, rows: int) -> NDArray[np.float32]:
        return np.ctypeslib.as_array(c.llama_get_logits(self._handle), (rows, self._vocab_size)).copy()


class Peer:
    def __init__(self, path: str, threads: int) -> None:
        c.llama_backend_init()
        self._model = c.llama_model_load_from_file(path.encode(), c.llama_model_default_params())
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        weakref.finalize(self, c.llama_model_free, self._model)
        self._threads = threads
        self.vocab_size: int = c.llama_vocab_n_tokens(c.llama_model_get_vocab(self._model))

    @contextlib.contextmanager
    def context(self, sequences: int, tokens_each: int, flash_attention: bool) -> Iterator[Context]:
        options = c.llama_context_default_params()
        options.n_seq_max = sequences
        options.n_ctx = options.n_batch = sequences * (tokens_each + -tokens_each % 256)
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = (
            c.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else c.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        handle = c.llama_init_from_model(self._model, options)
        try:
            yield Context(handle, self.vocab_size)
        finally:
            c.llama_free(handle)
