"""The response object, and the numbered events of its stream."""

import itertools
import time
from collections.abc import Iterable

from loadstone.sampling.params import SamplingParams
from loadstone.server.openai.responses.fields import ResponseFields
from loadstone.server.openai.responses.store import new_response_id
from loadstone.server.wire import Json, event


class Reply:
    def __init__(self, model: str, fields: ResponseFields, params: SamplingParams) -> None:
        self.id, self._numbers = new_response_id(), itertools.count()
        summary = None if fields.reasoning.summary == "none" else fields.reasoning.summary
        named = {"name": "response"} if fields.text.format.get("type") == "json_schema" else {}
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: getattr(fields, name) for name in _ECHOED},
            "background": False,
            "max_output_tokens": fields.token_limit,
            "reasoning": {"effort": fields.reasoning.effort, "summary": summary},
            "text": {"format": named | fields.text.format, "verbosity": fields.text.verbosity},
            "temperature": params.temperature,
            "top_p": params.top_p,
        }

    def response(self, status: str, output: Iterable[Json] = (), **fields: object) -> Json:
        return {
            **self._head,
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(output),
            "error": None,
            "usage": None,
            **fields,
        }

    def opening(self) -> str:
        response = self.response("in_progress")
        return self.about(response, "created") + self.about(response)

    def about(self, response: Json, what: str | None = None) -> str:
        return self.events([{"type": f"response.{what or response['status']}", "response": response}])

    def failure(self, code: str, message: str, param: str | None, output: Iterable[Json] = ()) -> str:
        """Some clients heed only the first of these events, and others only the second."""
        error = {"code": code, "message": message}
        first = self.events([{"type": "error", **error, "param": param}])
        return first + self.about(self.response("failed", output, error=error))

    def events(self, events: Iterable[Json]) -> str:
        return "".join(event({**each, "sequence_number": next(self._numbers)}, each["type"]) for each in events)


_ECHOED = (
    *("instructions", "metadata", "parallel_tool_calls", "previous_response_id", "store"),
    *("tool_choice", "tools", "top_logprobs", "truncation"),
)
