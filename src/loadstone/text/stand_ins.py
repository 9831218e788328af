"""The chat template for a model that has none: its family's usual one, or else a plain transcript."""

from dataclasses import dataclass

from loadstone.text.harmony.channels import MARKERS as HARMONY_MARKERS
from loadstone.text.vocabulary import Vocabulary

_PLAIN = "a plain transcript"


@dataclass(frozen=True)
class StandIn:
    origin: str
    template: str
    markers: tuple[str, ...] = ()
    """The added tokens that the template writes."""
    leading_ids: tuple[int, ...] = ()
    trailing_ids: tuple[int, ...] = ()
    """Around the prompt, as around any text."""
    next_turn: str | None = None
    """For a transcript, the text with which the model would go on to write the user's part."""

    @property
    def is_plain(self) -> bool:
        return self.origin == _PLAIN


def _turns(turn: str, opening: str, start: str = "") -> str:
    """`turn` is an expression of `role` and `text`. A turn with nothing to say for its role is left out."""
    return (
        "{% if tools or messages | selectattr('tool_calls') | list %}"
        "{{ raise_exception('It has no form for tools, as the model brings no template of its own') }}{% endif %}"
        + start
        + "{% for message in messages %}{% set role, text = message.role, message.content %}"
        + "{% if text is not string %}{{ raise_exception('The content of each message must be a string') }}{% endif %}"
        + f"{{{{ {turn} }}}}{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}"
    )


_BOS = "{{ bos_token }}"
# Gemma and Mistral have no turn for the system, whose text opens the user's next one.
_AFTER_SYSTEM = "not loop.first and loop.previtem.role == 'system'"
_BEFORE_USER = "role == 'system' and not loop.last and loop.nextitem.role in ('system', 'user')"


def _folding_system(user_start: str, user_end: str, answer: str) -> str:
    asked = f"('' if {_AFTER_SYSTEM} else {user_start}) + text | trim + ('\\n\\n' if {_BEFORE_USER} else {user_end})"
    return f"({answer}) if role == 'assistant' else ({asked}) if role in ('system', 'user') else ''"


def _mistral(space: str) -> StandIn:
    turn = _folding_system(f"'[INST]{space}'", "'[/INST]'", f"'{space}' + text | trim + eos_token")
    return StandIn("Mistral's usual one", _turns(turn, "''", _BOS), ("[INST]", "[/INST]", "</s>"))


_CHATML = _turns(r"'<|im_start|>' + role + '\n' + text + '<|im_end|>\n'", r"'<|im_start|>assistant\n'")
_CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
_GEMMA = StandIn(
    "Gemma's usual one",
    _turns(
        _folding_system(
            r"'<start_of_turn>user\n'",
            r"'<end_of_turn>\n'",
            r"'<start_of_turn>model\n' + text | trim + '<end_of_turn>\n'",
        ),
        r"'<start_of_turn>model\n'",
        _BOS,
    ),
    ("<start_of_turn>", "<end_of_turn>"),
)
_LLAMA_3 = StandIn(
    "Llama 3's usual one",
    _turns(
        r"'<|start_header_id|>' + role + '<|end_header_id|>\n\n' + text | trim + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        _BOS,
    ),
    ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
)
_PHI_3 = StandIn(
    "Phi-3's usual one",
    _turns(
        r"{'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>'}[role] + '\n' + text + '<|end|>\n'"
        " if role in ('system', 'user', 'assistant') else ''",
        r"'<|assistant|>\n'",
    ),
    ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
)
_PHI_4 = StandIn(
    "Phi-4's usual one",
    _turns("'<|im_start|>' + role + '<|im_sep|>' + text + '<|im_end|>'", "'<|im_start|>assistant<|im_sep|>'"),
    (*_CHATML_MARKERS, "<|im_sep|>"),
)
_GEMMA_4 = StandIn(
    "Gemma 4's usual one",
    _turns(
        r"'<|turn>' + ('model' if role == 'assistant' else role) + '\n' + text | trim + '<turn|>\n'",
        r"'<|turn>model\n'",
        _BOS,
    ),
    ("<|turn>", "<turn|>"),
)
_HARMONY = StandIn(
    "gpt-oss's usual one",
    _turns(
        "'<|start|>' + {'system': 'developer', 'assistant': 'assistant<|channel|>final'}.get(role, role)"
        " + '<|message|>' + text + '<|end|>'",
        "'<|start|>assistant'",
        "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>",
    ),
    HARMONY_MARKERS,
)
_GRANITE = StandIn(
    "Granite's usual one",
    _turns(
        r"'<|start_of_role|>' + role + '<|end_of_role|>' + text + '<|end_of_text|>\n'",
        "'<|start_of_role|>assistant<|end_of_role|>'",
    ),
    ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"),
)
_GLM_4 = StandIn(
    "GLM-4's usual one",
    _turns(
        r"{'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>'}[role] + '\n' + text"
        " if role in ('system', 'user', 'assistant') else ''",
        r"'<|assistant|>\n'",
        "[gMASK]<sop>",
    ),
    ("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"),
)
_TRANSCRIPT = _turns(r"role | capitalize + ': ' + text | trim + '\n'", "'Assistant:'")
_LONE_QUESTION = "messages | length == 1 and messages[0].role == 'user' and messages[0].content is string and not tools"
_TEXT_TO_TEXT = f"{{% if {_LONE_QUESTION} %}}{{{{ messages[0].content }}}}{{% else %}}{_TRANSCRIPT}{{% endif %}}"


def stand_in_for(family: str, vocabulary: Vocabulary) -> StandIn:
    """`family` is config.json's model_type, or GGUF's architecture."""
    added = {token.content for token in vocabulary.added.values()}
    for usual in _usual_ones(family, vocabulary):
        if added.issuperset(usual.markers):
            return usual
    if family == "t5":
        return StandIn(_PLAIN, _TEXT_TO_TEXT, leading_ids=vocabulary.leading_ids, trailing_ids=vocabulary.trailing_ids)
    return StandIn(_PLAIN, _TRANSCRIPT, leading_ids=vocabulary.leading_ids, next_turn="\nUser:")


def _usual_ones(family: str, vocabulary: Vocabulary) -> list[StandIn]:
    mistral = _mistral(" " if vocabulary.strips_first_space else "")  # Its byte-level vocabularies take no spaces.
    chatml = StandIn("the usual ChatML", _CHATML, _CHATML_MARKERS)
    match family:
        case "gemma2" | "gemma3" | "gemma3_text":
            return [_GEMMA]
        case "gemma4" | "gemma4_text":
            return [_GEMMA_4]
        case _ if family.startswith(("qwen2", "qwen3")):
            return [StandIn("Qwen's usual one", _CHATML, _CHATML_MARKERS)]
        case "gpt_oss" | "gpt-oss":
            return [_HARMONY]
        case "granite" | "granitemoe":
            return [_GRANITE]
        case "glm" | "glm4" | "chatglm":
            return [_GLM_4]
        case "smollm3":
            return [chatml]
        case "phi3":
            return [_PHI_3, _PHI_4]
        case "mistral" | "mixtral":
            return [mistral]
        case "llama":  # GGUF files call Mistral by this name too.
            return [_LLAMA_3, mistral, chatml]
    return []
