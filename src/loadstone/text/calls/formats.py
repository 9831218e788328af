"""The formats in which models write calls, under vLLM's names for their parsers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.calls.body import NAME, Body, words_of
from loadstone.text.calls.braced import Braced
from loadstone.text.calls.json_bodies import JsonObject, NameThenJson
from loadstone.text.calls.pythonic import Pythonic
from loadstone.text.calls.tagged import Tagged
from loadstone.text.reasoning import AUTOMATIC


@dataclass(frozen=True)
class CallFormat:
    """Two calls read: begin, open, body, close, between, open, body, close, end."""

    body: Body
    begin: str = ""
    open: str = ""
    close: str = ""
    between: str = ""
    end: str = ""
    is_bare: bool = False
    """Whether nothing marks the calls, so that they count only at the start of an answer and for a known tool."""
    lead: str = ""
    """A marker that may come before bare calls."""
    trail: str = ""
    short_ids: bool = False
    """Whether an id must be nine letters and digits."""

    @property
    def opening(self) -> str:
        return self.begin + self.open

    @property
    def trigger(self) -> str:
        """The marker that starts calls in the middle of an answer, if there is one."""
        return self.lead if self.is_bare else words_of(self.opening)[0]

    @property
    def markers(self) -> str:
        return " ".join((self.lead, self.begin, self.open, self.body.markers, self.close, self.end, self.trail))

    def require_writable(self, names: Iterable[str]) -> None:
        if not isinstance(self.body, JsonObject) and (odd := next(filterfalse(NAME.fullmatch, names), None)):
            raise RequestError(
                f"This model writes a tool's name without quotes, so it cannot be {odd!r:.80}. "
                "Use only letters, digits, _ and -.",
                "tools",
            )

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        written = (self.open + self.body.write(name, arguments) + self.close for name, arguments in calls)
        return self.begin + self.between.join(written) + self.end


def _each(open: str, close: str, body: Body | None = None) -> CallFormat:
    return CallFormat(body or JsonObject(), open=open, close=close, between="\n")


def _listed(begin: str = "", end: str = "", body: Body | None = None, **options: Any) -> CallFormat:
    return CallFormat(body or JsonObject(), begin=f"{begin}[", between=", ", end=f"]{end}", **options)


def _deepseek(body: Body, kind: str = "", fence: str = "", between: str = "") -> CallFormat:
    begin, open, close, end = (f"<｜tool▁{word}｜>" for word in ("calls▁begin", "call▁begin", "call▁end", "calls▁end"))
    return CallFormat(body, begin, open + kind, fence + close, between, end)


def _xml(tag: str) -> CallFormat:
    body = Tagged(">\n", "<parameter=", ">", "</parameter>", "</function>", padding="\n")
    return _each(f"<{tag}>\n<function=", f"\n</{tag}>", body)


def _glm(space: str) -> CallFormat:
    body = Tagged(space, "<arg_key>", f"</arg_key>{space}<arg_value>", "</arg_value>", "</tool_call>", "", space)
    return CallFormat(body, open="<tool_call>", between=space)


HERMES = _each("<tool_call>\n", "\n</tool_call>")
PHI4_MINI = _listed("<|tool_call|>", "<|/tool_call|>")
GEMMA4 = CallFormat(Braced(), open="<|tool_call>call:", close="<tool_call|>")
HARMONY_CALLS = "openai"
_HARMONY = CallFormat(NameThenJson("<|channel|>commentary json<|message|>"), open="to=functions.", close="<|call|>")
"""As templates write earlier calls. A model's own answers vary more, and text/harmony/ reads and forces those."""
_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
_INVOKE = Tagged('">\n', '<parameter name="', '">', "</parameter>", "</invoke>")
_LLAMA_JSON = CallFormat(JsonObject("parameters"), between="; ", is_bare=True, lead="<|python_tag|>")
_PYTHONIC = _listed(body=Pythonic(), is_bare=True, lead="<|python_tag|>")

FORMATS: dict[str, tuple[CallFormat, ...]] = {
    **dict.fromkeys(("hermes", "qwen3_json", "granite4"), (HERMES,)),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "step3p5", "granite_toolcall_parser"), (_xml("tool_call"),)),
    "gemma4": (GEMMA4,),
    HARMONY_CALLS: (_HARMONY,),
    "seed_oss": (_xml("seed:tool_call"),),
    "glm45": (_glm("\n"),),
    "glm47": (_glm(""),),
    "minimax_m2": (CallFormat(_INVOKE, "<minimax:tool_call>\n", '<invoke name="', "\n", end="</minimax:tool_call>"),),
    "mistral": (
        CallFormat(NameThenJson("[ARGS]", "[CALL_ID]"), open="[TOOL_CALLS]", short_ids=True),
        _listed("[TOOL_CALLS]", short_ids=True),
        _listed("[TOOL_CALLS] ", short_ids=True),
    ),
    "deepseek_v3": (_deepseek(NameThenJson("\n```json\n"), f"function{_DEEPSEEK_SEPARATOR}", "\n```", "\n"),),
    "deepseek_v31": (_deepseek(NameThenJson(_DEEPSEEK_SEPARATOR)),),
    "granite": (_listed("<|tool_call|>"),),
    "granite-20b-fc": (_each("<function_call> ", ""),),
    "phi4_mini_json": (PHI4_MINI, _listed("functools")),
    "internlm": (_each("<|action_start|><|plugin|>\n", "<|action_end|>", JsonObject("parameters")),),
    "longcat": (_each("<longcat_tool_call>\n", "\n</longcat_tool_call>"),),
    "hunyuan_a13b": (_listed("<tool_calls>", "</tool_calls>"),),
    "llama_nemotron_json": (_listed("<TOOLCALL>", "</TOOLCALL>"),),
    "lfm2": (_listed("<|tool_call_start|>", "<|tool_call_end|>", Pythonic()),),
    "olmo3": (CallFormat(Pythonic(), begin="<function_calls>", between="\n", end="</function_calls>"),),
    **dict.fromkeys(("llama3_json", "llama4_json"), (_LLAMA_JSON,)),
    "xlam": (_listed(is_bare=True),),
    "pythonic": (_PYTHONIC,),
    "llama4_pythonic": (_listed(body=Pythonic(), is_bare=True, lead="<|python_start|>", trail="<|python_end|>"),),
}
"""Where a name has several, the template or the vocabulary decides."""
TOOL_CALL_PARSERS = (*AUTOMATIC, "none", *sorted(FORMATS))
