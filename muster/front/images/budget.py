"""The memory that a front gives to decoded images. A file of 600 bytes can become 9 MB of pixels."""

from functools import cache

from muster.errors import RequestError
from muster.topology.probe import available_memory

_SHARE_OF_MEMORY = 1 / 32
_LEAST_BYTES = 256 << 20  # more than one request's images can have


class Budget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.held_bytes = limit_bytes, 0

    def take(self, size: int) -> None:
        if self.held_bytes + size > self.limit_bytes:
            message = f"the images of open requests fill this server's {self.limit_bytes >> 20} MiB for them; try again"
            raise RequestError(message, status=429, code="too_many_images")
        self.held_bytes += size

    def give_back(self, size: int) -> None:
        self.held_bytes -= size


@cache
def front_budget() -> Budget:
    """One for the process, whichever models it serves."""
    return Budget(max(_LEAST_BYTES, int(available_memory() * _SHARE_OF_MEMORY)))
