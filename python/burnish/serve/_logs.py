"""Keeping clients from filling the server's log."""

import logging
from dataclasses import dataclass

RECORDS_A_MINUTE = 5


@dataclass
class _Minute:
    start: float
    records: int = 0


class RateLimit(logging.Filter):
    """Passes a few records a minute from each line of code, so a flood hides no other message."""

    def __init__(self) -> None:
        super().__init__()
        self._minutes: dict[tuple[str, int], _Minute] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        source = record.pathname, record.lineno
        minute = self._minutes.get(source)
        if minute is None or not 0 <= record.created - minute.start < 60:
            if minute and (dropped := minute.records - RECORDS_A_MINUTE) > 0:
                record.msg = f"{record.msg} ({dropped} like this were left out before it)"
            minute = self._minutes[source] = _Minute(record.created)
        minute.records += 1
        return minute.records <= RECORDS_A_MINUTE
