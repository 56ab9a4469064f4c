"""Cutting a picture into tiles that follow its shape, so that small print and wide pictures keep their detail."""

import math

from vlp.data.records import Box
from vlp.data.text.chat import MAX_TILES_A_SIDE


def tile_grid(width: int, height: int, most: int) -> tuple[int, int]:
    """Return the rows and columns of the finest grid that, with the whole picture, makes at most `most` tiles.

    The longer side is cut into equal parts, and the shorter into as many of that size as cover it. Where no grid of
    two tiles or more fits, this gives 0 and 0.
    """
    for along in range(MAX_TILES_A_SIDE, 1, -1):
        across = math.ceil(along * min(width, height) / max(width, height))
        if along * across < most:
            return (across, along) if width >= height else (along, across)
    return 0, 0


def tile_boxes(rows: int, columns: int) -> list[Box]:
    """Return each tile's box by rows, and last that of the whole picture."""
    tiles = [
        (column / columns, row / rows, (column + 1) / columns, (row + 1) / rows)
        for row in range(rows)
        for column in range(columns)
    ]
    return [*tiles, (0.0, 0.0, 1.0, 1.0)]
