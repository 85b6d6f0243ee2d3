"""What the downloads of tokenizer and weights share."""

import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import errors

from muster.errors import ModelError

T = TypeVar("T")

_OUTAGE_S = 300
_UNREACHED_S = 3  # a hub that has never answered is more likely absent than down
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 10
_THROTTLED_S = 20


def outlast(attempt: Callable[[], T], *, reached: bool = True) -> T:
    """Tries again through an outage of the hub or the network. `reached` says that the hub has answered before."""
    pause_s, paused_s = _FIRST_PAUSE_S, 0.0
    while True:
        try:
            return attempt()
        except Exception as error:  # the transport's errors differ between releases of the hub's client
            status = status_of(error)
            reached |= status is not None
            if not _may_pass(error, status) or paused_s >= (_OUTAGE_S if reached else _UNREACHED_S):
                raise
        time.sleep(_THROTTLED_S if status == 429 else pause_s)
        paused_s, pause_s = paused_s + pause_s, min(2 * pause_s, _LONGEST_PAUSE_S)


def _may_pass(error: Exception, status: int | None) -> bool:
    if status is not None:
        return status >= 500 or status in (408, 429)
    if isinstance(error, OSError) and error.errno:  # the disk's; a part may have been cleared away by another node
        return isinstance(error, FileNotFoundError)
    return not any(isinstance(each, ModelError | errors.OfflineModeIsEnabled) for each in (error, error.__cause__))


def status_of(error: BaseException) -> int | None:
    """A mirror's errors lack the hub's own headers, so the client wraps them as if it had reached nothing."""
    answers = (each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError))
    return next((answer.response.status_code for answer in answers), None)


def explain(error: BaseException) -> str:
    """Why a request to the hub failed. The error's own text may hold a signed URL or the endpoint's password."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if (status := status_of(error)) in (401, 403):
        return (
            f"the hub answered {status}; accept the model's terms on its page, then set HF_TOKEN or run `hf auth login`"
        )
    if status is not None:
        return f"the hub answered {status}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'the cache'} cannot be written ({error.strerror})"
    return f"the hub cannot be reached ({type(error).__name__})"
