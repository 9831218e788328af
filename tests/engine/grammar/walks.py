"""Generation without a model: the real requests, sampler and text, on logits that the test makes up."""

import functools

import numpy as np
import sentencepiece

from loadstone import SamplingParams, StructuredOutputsParams, load_tokenizer
from loadstone.engine.generation import Generation
from loadstone.engine.requests import RequestMaker
from loadstone.engine.settings import EngineSettings
from loadstone.sampling import sample
from loadstone.sampling.draw import Drawn
from loadstone.text import end_token_ids
from tests.text import samples

PADDING = 37
MARKERS = {"<think>": 4, "</think>": 4, "<tool_call>": 4, "[THINK]": 3, "[/THINK]": 3, "<|tool|>": 3}
STRADDLERS = [">Ċ", ">{", ">x", "ĊĊ", "ĊĊĊ", ".Ċ", "aĊ", "Ġyes", "yes"]


def _byte_level():
    tokens = [*samples.BYTE_TOKENS, *STRADDLERS]
    kinds = [3] * len(samples.CONTROL) + [1] * (len(tokens) - len(samples.CONTROL))
    settings = samples.gguf_settings(tokens=[*tokens, *MARKERS], token_type=[*kinds, *MARKERS.values()])
    return samples.from_gguf(settings)


def _pieces():
    model = sentencepiece.SentencePieceProcessor(model_proto=samples.trained_pieces())
    return samples.from_gguf(samples.piece_settings(model))


_LOADERS = {
    "bytes": _byte_level,
    "pieces": _pieces,
    "smollm": lambda: load_tokenizer(samples.CHAT_MODEL),
    "t5": lambda: load_tokenizer(samples.T5_MODEL),
}


class Walker:
    def __init__(self, tokenizer, encoder_decoder=False, end_ids=None):
        self.tokenizer, self.size = tokenizer, len(tokenizer) + PADDING
        self.end_ids = sorted(end_token_ids(tokenizer) if end_ids is None else end_ids)
        settings = EngineSettings.from_keywords(model="m", reasoning_parser="none")
        self._latest = ()
        self.maker = RequestMaker(tokenizer, self.size, 4096, self.end_ids, settings, encoder_decoder)

    def ids(self, *parts):
        """Each part is text, or a list of tokens as the vocabulary spells them."""
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False)
        return [
            each
            for part in parts
            for each in (encode if isinstance(part, str) else self.tokenizer.convert_tokens_to_ids)(part)
        ]

    def request(self, constraint, prompt=None, **params):
        params = SamplingParams(
            **{"max_tokens": 400, **params}, structured_outputs=StructuredOutputsParams(**constraint)
        )
        return self.maker.request(prompt or self.maker.text_prompt("Hello"), params)

    def answer(self, constraint, prompt=None, wants=(), liking=(), seed=0, **params):
        """The model writes `wants` as far as it may, and then draws at random, with a liking for some tokens."""
        outputs, rng = [], np.random.default_rng(seed)
        generation = Generation(
            self.request(constraint, prompt, seed=seed, **params), self.tokenizer, outputs.append, False
        )
        sequence, wanted = generation.sequences[0], iter(wants)
        while not generation.finished:
            logits = 3 * rng.random(self.size, np.float32)
            logits[list(liking)] += np.log(self.size) - 0.5
            logits[next(wanted, [])] += 1000
            drawn = sample.answer(logits, sequence.ask_at(sequence.length - 1))
            assert isinstance(drawn, Drawn), drawn
            sequence.append(drawn.token_id)
            generation.add_token(0, drawn)
        return outputs[0].outputs[0]

    def admits(self, constraint, *parts, prompt=None):
        """Whether the model can write just this, and end there."""
        ids = self.ids(*parts)
        if self._latest[:2] != (constraint, prompt):
            self._latest = constraint, prompt, self.request(constraint, prompt).guide
        guide = self._latest[2].copy()
        for count, token_id in enumerate([*ids, self.end_ids[0]], 1):
            if not int(guide.permitted[token_id // 32]) >> token_id % 32 & 1:
                return False
            verdict = guide.advance(token_id)
            if verdict.is_end or verdict.completes:
                return count == len(ids) + verdict.is_end
        return False


@functools.cache
def walker(kind="bytes"):
    return Walker(_LOADERS[kind](), encoder_decoder=kind == "t5")
