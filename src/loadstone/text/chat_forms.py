"""A model's chat templates, and what follows from each: its control tokens, and its end of turn."""

import logging
from collections.abc import Mapping
from functools import cached_property

from loadstone.text.control import ControlShield
from loadstone.text.harmony.channels import CHANNEL, marker_ids
from loadstone.text.stand_ins import StandIn
from loadstone.text.template import chosen_template
from loadstone.text.turn_end import TurnEnd, turn_end_of
from loadstone.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_FORMS_KEPT = 8


class ChatForm:
    def __init__(self, template: str, vocabulary: Vocabulary, stand_in: StandIn | None = None) -> None:
        self.template, self._vocabulary, self._stand_in = template, vocabulary, stand_in
        self._warnings: set[str] = set()

    @cached_property
    def shield(self) -> ControlShield:
        return ControlShield(self._vocabulary, self.template, trusts_answers=not self.is_harmony)

    @cached_property
    def is_harmony(self) -> bool:
        return CHANNEL in self.template and bool(marker_ids(self._vocabulary))

    @cached_property
    def turn_end(self) -> TurnEnd | None:
        if self._stand_in is None or not self._stand_in.is_plain:
            end = turn_end_of(self.template, self._vocabulary)
            return None if end and self.is_harmony and end.token_id in self._vocabulary.false_end_ids else end
        return None if self._stand_in.next_turn is None else TurnEnd(self._stand_in.next_turn, of_transcript=True)

    def warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning(warning)

    def framed(self, ids: list[int]) -> list[int]:
        """A template writes its own special tokens, but a plain transcript gets those of any text."""
        return ids if self._stand_in is None else [*self._stand_in.leading_ids, *ids, *self._stand_in.trailing_ids]


class ChatForms:
    def __init__(self, vocabulary: Vocabulary, templates: Mapping[str, str], origin: str, stand_in: StandIn) -> None:
        self.templates = templates
        self.origin = origin if templates else stand_in.origin
        self.is_plain = not templates and stand_in.is_plain
        self._vocabulary, self._stand_in = vocabulary, stand_in
        self._forms: dict[str, ChatForm] = {}

    def chosen(self, requested: object, *, has_tools: bool) -> ChatForm:
        """`requested` is a template's text, the name of one of the model's, or None for the model's own choice."""
        if requested is None and not self.templates:
            return self._stand_in_form
        template = chosen_template(self.templates, requested, has_tools=has_tools)
        if len(self._forms) > _FORMS_KEPT:
            self._forms.clear()
        return self._forms.setdefault(template, ChatForm(template, self._vocabulary))

    @cached_property
    def _stand_in_form(self) -> ChatForm:
        logger.warning(
            "This model has no chat template, so chats use %s. "
            "--chat-template (chat_template= in Python) gives it another.",
            self._stand_in.origin,
        )
        return ChatForm(self._stand_in.template, self._vocabulary, self._stand_in)
