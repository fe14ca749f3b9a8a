"""Drawing a game from lines and discs, with no display or GPU."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

AGENT = "#e0620d"
OPPONENT = "#3987d6"
GROUND = "#8a929c"
_BACKGROUND = "#f5f5f2"
_WIDTH = 400
_OVERSAMPLING = 2


class Sketch:
    """A view of the plane from `low` to `high`, both (x, y), with y upwards."""

    def __init__(self, low: tuple[float, float], high: tuple[float, float]) -> None:
        self._corner = np.array([low[0], high[1]])
        self._scale = _WIDTH * _OVERSAMPLING / (high[0] - low[0])
        size = (_WIDTH * _OVERSAMPLING, round(self._scale * (high[1] - low[1])))
        self._image = Image.new("RGB", size, _BACKGROUND)
        self._pen = ImageDraw.Draw(self._image)

    def line(self, points: Iterable[ArrayLike], colour: str, radius: float) -> None:
        """With round ends, so that a single point is a disc."""
        pixels = (np.array(list(points)) - self._corner) * (self._scale, -self._scale)
        pixel_radius = radius * self._scale
        self._pen.line(pixels.ravel().tolist(), colour, round(2 * pixel_radius))
        for end in pixels[[0, -1]]:
            self._pen.ellipse([*(end - pixel_radius), *(end + pixel_radius)], colour)

    def finished(self) -> Image.Image:
        return self._image.reduce(_OVERSAMPLING)


def circle(radius: float) -> list[tuple[float, float]]:
    return [(radius * np.cos(a), radius * np.sin(a)) for a in np.linspace(0, 2 * np.pi, 73)]
