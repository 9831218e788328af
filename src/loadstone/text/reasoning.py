"""Finds how a model sets its reasoning apart from its answer."""

from dataclasses import dataclass

from loadstone.text.messages import Message, plain_messages
from loadstone.text.tokenizer import Tokenizer

_THINK = ("<think>", "</think>")
_GEMMA4 = ("<|channel>thought", "<channel|>")
_OWN_MARKERS = {
    "mistral": ("[THINK]", "[/THINK]"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
    "minimax_m3": ("<mm:think>", "</mm:think>"),
    "gemma4": _GEMMA4,
    "granite": ("Here is my thought process:", "Here is my response:"),
}
_THINKERS = (
    "deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 granite_thinking_parser holo2 kimi_k2 ling3 mimo "
    "minimax_m2 nemotron_v3 olmo3 poolside_v1 qwen3 step3 step3p5 step5"
)
_MARKERS = dict.fromkeys(_THINKERS.split(), _THINK) | _OWN_MARKERS
AUTOMATIC = ("auto", "hf")
"""Names of parsers that leave the choice to the checkpoint. The second is vLLM's."""
HARMONY_PARSER = "openai_gptoss"
"""That format has no pair of markers. text/harmony/ reads it."""
REASONING_PARSERS = (*AUTOMATIC, "none", *sorted([*_MARKERS, HARMONY_PARSER]))


@dataclass(frozen=True)
class Reasoning:
    start: str
    end: str
    opened: bool
    """Whether the prompt has already written `start`. If not, the model may write it first, or not reason at all."""
    resumed: bool = False
    """Whether the prompt has also written some of the reasoning."""
    closed: bool = False
    """Whether the prompt has also written `end`, so that a constraint leaves no room for more."""

    @property
    def recurs(self) -> bool:
        """Gemma 4 may open its channel again at any point of an answer, mostly just to close it."""
        return (self.start, self.end) == _GEMMA4


def reasoning_after(
    tokenizer: Tokenizer,
    prompt: str,
    chat_template: str | None,
    has_tools: bool,
    *,
    parser: str,
    continued: Message | None = None,
) -> Reasoning | None:
    """None if the answer to this prompt cannot begin with reasoning. `continued` is the message it goes on with."""
    template = tokenizer._chats.chosen(chat_template, has_tools=has_tools).template
    markers = _markers_of(tokenizer, template) if parser in AUTOMATIC else _MARKERS.get(parser)
    if markers is None:
        return None
    (start, end), prompt = markers, prompt.rstrip()
    begun = "" if continued is None else plain_messages([continued])[0]["content"].strip()
    if prompt.endswith(start):
        return Reasoning(start, end, opened=True)
    if not begun:
        reasoning = Reasoning(start, end, opened=False, closed=prompt.endswith(end))
        return None if reasoning.closed and not reasoning.recurs else reasoning
    # Only the final message counts: an earlier one may quote a marker.
    is_open = begun.startswith(start) or prompt.removesuffix(begun).rstrip().endswith(start)
    return Reasoning(start, end, opened=True, resumed=True) if is_open and end not in begun else None


def _markers_of(tokenizer: Tokenizer, template: str) -> tuple[str, str] | None:
    """Those that the template knows, or failing that, those that the vocabulary has a token for."""
    known = (_THINK, *_OWN_MARKERS.values())
    in_template = [(start, end) for start, end in known if start in template or end in template]
    in_vocabulary = [(start, end) for start, end in known if tokenizer._vocabulary.encoder.token_to_id(end) is not None]
    return next(iter(in_template + in_vocabulary), None)
