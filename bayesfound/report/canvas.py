"""A figure of panels, in one style."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY = "0.8"
DOTS = 2000
MOST_LABELS = 16
_LONGEST_LABEL = 32
_is_detached = ContextVar("is_detached", default=False)


def detached() -> AbstractContextManager[object]:
    """Make figures that pyplot does not know of, and so neither shows nor keeps."""
    return _is_detached.set(True)


@contextmanager
def canvas(
    count: int, title: str = "", across: int = 0, size: tuple[float, float] = (4.4, 3.4)
) -> Iterator[tuple[Figure, Callable[[str], Axes]]]:
    """Yield a figure, and a function that adds its next panel given a title."""
    across = across or (2 if count == 4 else min(count, 3))
    down, places = math.ceil(count / across), iter(range(1, count + 1))
    inches = max(6, size[0] * across), 0.4 + size[1] * down
    # A name such as "cost $ per $" must not be typeset as mathematics.
    with mpl.rc_context({"text.parse_math": False}):
        if _is_detached.get():
            figure = Figure(figsize=inches, layout="constrained")
        else:
            import matplotlib.pyplot as plt

            figure = plt.figure(figsize=inches, layout="constrained")

        def panel(name: str) -> Axes:
            axes = figure.add_subplot(down, across, next(places), title=shortened(name, 48))
            axes.spines[["top", "right"]].set_visible(False)
            return axes

        yield figure, panel
        if title:
            figure.suptitle(title)


def shortened(name: object, most: int = _LONGEST_LABEL) -> str:
    text = " ".join(str(name).split())
    return text if len(text) <= most else f"{text[: most - 9]}…{text[-8:]}"


def draw_points(
    axes: Axes, values: pd.DataFrame, quantity: str, zero: bool = True, most: int = MOST_LABELS
) -> None:
    """Draw a row for each estimate and its interval, and name as many as can be read."""
    rank, are_few = np.arange(len(values)), len(values) <= most
    if zero:
        axes.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    axes.hlines(rank, values["lower"], values["upper"], linewidth=2 if are_few else 0.5, alpha=0.6)
    axes.plot(values["estimate"], rank, "o", markersize=5 if are_few else 1.5)
    shown = np.unique(np.linspace(0, len(values) - 1, most).round().astype(int))
    axes.set_yticks(rank[shown], [shortened(name) for name in values.index[shown]])
    axes.locator_params(axis="x", nbins=5)
    axes.set(xlabel=quantity, ylim=(len(values) - 0.5, -0.5))
