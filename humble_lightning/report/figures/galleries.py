"""Grids of the images that a person would want to look at."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from humble_lightning.evaluation.results import Results
from humble_lightning.report import wording
from humble_lightning.report.figures.style import SIZE, styled

#: Titles, by the names of the galleries' files.
GALLERIES = {
    "deferred": "Deferred, most doubtful first",
    "confidently_wrong": "Wrong and answered, most confident first",
}
#: Few and large, so that captions can be read on a small card.
COLUMNS = 3
ROWS = 4
# In the axes' units, where a cell is 1 wide. The two halves are equally long on the page.
CELL_HEIGHT = 1.2
HALF_WIDTH = 0.3
HALF_HEIGHT = 0.34
STRIP_SCALE = 4.8
LONGEST_LINE = 18
LINE_INCHES = 1.63
TITLE_INCHES = 0.35


@styled
def gallery(results: Results, name: str) -> Figure | None:
    """The captioned images of ``results.galleries[name]``, each of shape ``(1 or 3, height, width)`` in [0, 1].

    Returns ``None`` without an image.
    """
    images = results.galleries.get(name)
    if not images:
        return None
    # Several pictures side by side take a whole line.
    _, height, width = images[0][1].shape
    cells = COLUMNS if width >= 3 * height else 1
    images = images[: COLUMNS * ROWS // cells]
    lines = math.ceil(len(images) * cells / COLUMNS)
    inches = lines * LINE_INCHES
    figure = Figure(figsize=(SIZE[0], inches + TITLE_INCHES))
    axes = figure.add_axes((0.02, 0.0, 0.96, inches / (inches + TITLE_INCHES)))
    axes.set_title(GALLERIES.get(name) or wording.readable(name), y=1.0)
    for number, (caption, image) in enumerate(images):
        row, column = divmod(number * cells, COLUMNS)
        centre = column + cells / 2
        top = row * CELL_HEIGHT
        _draw_image(axes, image, centre, top + 0.43, 1 if cells == 1 else STRIP_SCALE)
        text = "\n".join(_shortened(line) if cells == 1 else line for line in caption.splitlines())
        axes.text(centre, top + 0.86, text, ha="center", va="top", fontsize=10.5)
    axes.set(xlim=(0, COLUMNS), ylim=(lines * CELL_HEIGHT, 0))
    axes.set_axis_off()
    return figure


def _draw_image(axes: Axes, image: Tensor, x: float, y: float, scale: float) -> None:
    """Centred on the point, in its own proportions."""
    pixels = image.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1).numpy()
    height, width, _ = pixels.shape
    half_width = scale * HALF_WIDTH * width / max(height, width)
    half_height = scale * HALF_HEIGHT * height / max(height, width)
    extent = (x - half_width, x + half_width, y + half_height, y - half_height)
    axes.imshow(pixels, extent=extent, aspect="auto", interpolation="nearest")


def _shortened(line: str) -> str:
    """Cut in the middle, since a caption ends in the confidence."""
    if len(line) <= LONGEST_LINE:
        return line
    return f"{line[:11]}…{line[-6:]}"
