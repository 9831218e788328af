"""Finished responses, kept in memory for previous_response_id and item references."""

import json
import threading
import uuid
from collections import OrderedDict
from http import HTTPStatus

from loadstone.server.failures import Failure
from loadstone.server.wire import Json, json_text

MAX_STORED_BYTES = 128 << 20


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so items need no index of their own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Store:
    """Each entry is whole, so dropping one breaks no later response. The longest unused go first."""

    def __init__(self, capacity: int = MAX_STORED_BYTES) -> None:
        self._capacity, self._size = capacity, 0
        self._entries: OrderedDict[str, tuple[str, str]] = OrderedDict()  # ASCII, so a character takes a byte.
        self._lock = threading.Lock()

    def keep(self, response: Json, history: str) -> None:
        """`history` is the JSON of what led up to the response."""
        entry = (json_text(response), history)
        if (size := _size(entry)) > self._capacity:
            return
        with self._lock:
            self._entries[response["id"]] = entry
            self._size += size
            while self._size > self._capacity:
                self._size -= _size(self._entries.popitem(last=False)[1])

    def response(self, response_id: str, param: str) -> str:
        return self._entry(response_id, f"response {response_id!r:.80}", param)[0]

    def continuation(self, response_id: str) -> tuple[Json, list[Json]]:
        """The response's history and its output."""
        response, history = self._entry(response_id, f"response {response_id!r:.80}", "previous_response_id")
        return json.loads(history), json.loads(response)["output"]

    def item(self, wanted: str, param: str) -> Json:
        what, response_id = f"item {wanted!r:.80}", "resp_" + wanted.partition("_")[2].partition("_")[0]
        for item in json.loads(self._entry(response_id, what, param)[0])["output"]:
            if item["id"] == wanted:
                return dict(item)
        raise self._missing(what, param)

    def delete(self, response_id: str) -> None:
        with self._lock:
            if response_id not in self._entries:
                raise self._missing(f"response {response_id!r:.80}", "response_id")
            self._size -= _size(self._entries.pop(response_id))

    def _entry(self, response_id: str, what: str, param: str) -> tuple[str, str]:
        with self._lock:
            if response_id not in self._entries:
                raise self._missing(what, param)
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

    def _missing(self, what: str, param: str) -> Failure:
        return Failure(
            HTTPStatus.NOT_FOUND,
            f"The {what} was not found. The server keeps the latest {self._capacity >> 20} MiB of responses until it "
            "stops, and none that had store set to false. Send the whole conversation as input.",
            param,
        )


def _size(entry: tuple[str, str]) -> int:
    return sum(map(len, entry))
