"""What the protocols that continue a plain text have in common: TGI's, TGIS's, DistServe's and KoboldAI's."""

from loadstone.engine.engine import Engine
from loadstone.engine.requests import Prompt
from loadstone.errors import RequestError
from loadstone.server.service import Service
from loadstone.text.spans import start_token_ids


def cut_prompt(engine: Engine, text: str, kept: int | None, lasting: str = "") -> Prompt:
    """At most `kept` tokens of `lasting + text`. The start of `text` goes first; a start token stays."""
    prompt = engine.requests.text_prompt(lasting + text, keep_last=kept)
    if prompt.text is not None:
        return prompt
    head = [*start_token_ids(engine.tokenizer), *engine.tokenizer.encode(lasting, add_special_tokens=False)]
    del head[len(prompt.token_ids) - 1 :]
    return engine.requests.token_prompt(head + prompt.token_ids[len(head) :])


def adapter_named(service: Service, name: str | None, field: str) -> str | None:
    """Unlike a model's name, an adapter's that is not known never means the model."""
    adapters = service.engine.requests.adapters
    if name in adapters:
        return name
    if name and name not in service.model_names:
        raise RequestError(
            f"{field} is {name!r:.200}, but the server's adapters are: {', '.join(adapters) or 'none'}. "
            "Name one of those, or load this one with --lora-modules.",
            field,
        )
    return None
