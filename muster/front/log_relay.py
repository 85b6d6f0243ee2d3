"""What a front's process logs, on its way to the controller's journal."""

import logging

from muster.protocol.fronts import Note


class LogRelay(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._notes: list[Note] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._notes.append(Note(record.levelno, self.format(record).encode(errors="backslashreplace").decode()))

    def take(self) -> list[Note]:
        notes, self._notes = self._notes, []
        return notes
