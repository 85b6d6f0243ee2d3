"""Reading server-sent events, as OpenAI's routes and SGLang's /generate write them: an event's data is one line."""

from collections.abc import Iterable, Iterator

DONE = b"[DONE]"  # the data of a stream's last event
_FIELD = b"data:"


def event_data(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Skips comments, other fields and empty data."""
    for line in lines:
        if line.startswith(_FIELD) and (data := line.removeprefix(_FIELD).strip()):
            yield data
