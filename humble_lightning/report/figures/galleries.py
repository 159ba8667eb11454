"""Grids of the images that a person would want to look at."""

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
COLUMNS = 4
ROWS = 3
# In the axes' units, where a cell is 1 wide. The two halves are equally long on the page.
CELL_HEIGHT = 1.2
HALF_WIDTH = 0.3
HALF_HEIGHT = 0.38
STRIP_SCALE = 3.15
LONGEST_LINE = 19


@styled
def gallery(results: Results, name: str) -> Figure | None:
    """The captioned images of ``results.galleries[name]``, each of shape ``(1 or 3, height, width)`` in [0, 1].

    Returns ``None`` without an image.
    """
    images = results.galleries.get(name)
    if not images:
        return None
    figure = Figure(figsize=SIZE)
    axes = figure.add_axes((0.02, 0.0, 0.96, 0.91))
    axes.set_title(GALLERIES.get(name) or wording.readable(name), y=1.01)
    # Several pictures side by side take the room of two cells.
    _, height, width = images[0][1].shape
    cells = 2 if width >= 3 * height else 1
    for number, (caption, image) in enumerate(images[: COLUMNS * ROWS // cells]):
        row, column = divmod(number * cells, COLUMNS)
        centre = column + cells / 2
        top = row * CELL_HEIGHT
        _draw_image(axes, image, centre, top + 0.4, 1 if cells == 1 else STRIP_SCALE)
        text = "\n".join(_shortened(line) if cells == 1 else line for line in caption.splitlines())
        axes.text(centre, top + 0.82, text, ha="center", va="top", fontsize=7)
    axes.set(xlim=(0, COLUMNS), ylim=(ROWS * CELL_HEIGHT, 0))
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
    return f"{line[:12]}…{line[-6:]}"
