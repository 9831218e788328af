"""A back end's warnings go to the server's log, since nobody sees a worker's own."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from loadstone.cluster.wire.messages import Remark

_SPEAKERS = ("loadstone.backends", "loadstone.cluster.devices")


class _Forwarder(logging.Handler):
    def __init__(self, tell: Callable[[object], None]) -> None:
        super().__init__(logging.WARNING)
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        self._tell(Remark(record.levelno, record.getMessage()))


@contextlib.contextmanager
def warnings_told(tell: Callable[[object], None]) -> Iterator[None]:
    forwarder, loggers = _Forwarder(tell), list(map(logging.getLogger, _SPEAKERS))
    for logger in loggers:
        logger.addHandler(forwarder)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(forwarder)
