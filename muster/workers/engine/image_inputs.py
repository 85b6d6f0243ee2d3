"""Which of a step's tokens stand for images, and the hidden states that go in their places."""

import numpy as np
from torch import Tensor

from muster.kernels.transfer import uploaded
from muster.workers.models.stage import Stage
from muster.workers.scheduling.steps import Part


class ImageInputs:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._unfinished: dict[int, Tensor] = {}  # by row: the states of the image in which its last chunk ended

    def see(self, part: Part, width: int) -> list[tuple[slice, Tensor | None]]:
        """A rank without the tower has only the places."""
        seen, tower, place = [], self._stage.tower, len(part.decodes) * width
        for chunk in part.chunks:
            states = self._unfinished.pop(chunk.row, None)
            for image in chunk.images:
                first, end = max(image.start, chunk.start), min(image.end, chunk.end)
                if tower and image.pixels:
                    pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, -1, 3).copy()
                    states = tower(uploaded(pixels, self._stage.device))
                own = None if states is None else states[first - image.start : end - image.start]
                seen.append((slice(place + first - chunk.start, place + end - chunk.start), own))
                if states is not None and end < image.end:
                    self._unfinished[chunk.row] = states
            place += len(chunk.tokens)
        return seen
