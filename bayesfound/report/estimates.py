"""`Estimates.plot()`: a forest plot, or an interaction plot."""

import math
import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from bayesfound.base.errors import BayesfoundError, require_choice
from bayesfound.report.canvas import GREY, MOST_LABELS, canvas, draw_points, shortened
from bayesfound.results.estimands.estimates import Estimates

_MOST_LINES, _MOST_PANELS, _MOST_NAMED = 10, 12, 100
_MOST_POINTS = 8  # More values of a number are drawn as a curve.
_ROW_INCHES, _DODGE, _TITLE_WIDTH = 0.22, 0.2, 64


def plot_estimates(
    estimates: Estimates, prob: float, simultaneous: bool, kind: str | None
) -> Figure:
    table, cells = estimates.summary(prob, simultaneous), estimates._cells
    sizes = {name: len(own.cat.categories) for name, own in cells.items()}
    varied = [name for name in cells if sizes[name] > 1] or list(cells)[:1]
    panels = math.prod(sizes[name] for name in varied[2:])
    fits = panels <= _MOST_PANELS and all(sizes[name] <= _MOST_LINES for name in varied[1:2])
    if kind is None:
        is_curve = _is_curve(cells[varied[0]].cat.categories)
        is_crossed = (
            len(varied) > 1 and sizes[varied[0]] <= MOST_LABELS and estimates._scale is None
        )
        kind = "interaction" if fits and (is_curve or is_crossed) else "forest"
    require_choice("kind", kind, ("forest", "interaction"))
    title = f"{estimates._title}, with {100 * prob:g}% {'simultaneous ' * simultaneous}intervals"
    title, frame = textwrap.fill(title, _TITLE_WIDTH), table.reset_index(drop=True)
    if kind == "forest":
        height = 1.2 + _ROW_INCHES * min(len(frame), _MOST_NAMED)
        with canvas(1, title, size=(6.4, max(2.0, height))) as (figure, panel):
            _draw_forest(panel(""), frame, cells[varied], estimates)
        return figure
    if not fits:
        raise BayesfoundError(
            f"An interaction plot has up to {_MOST_LINES} lines in each of {_MOST_PANELS} panels. "
            "Put the column with most values first, or use kind='forest'."
        )
    parts = list(cells.groupby(varied[2:], observed=True)) if varied[2:] else [((), cells)]
    with canvas(len(parts), title) as (figure, panel):
        for key, own in parts:
            axes = panel(
                ", ".join(f"{x} = {value}" for x, value in zip(varied[2:], key, strict=True))
            )
            axes.sharey(figure.axes[0])
            _draw_lines(axes, frame, own[varied[:2]])
            axes.set_ylabel(_quantity(estimates))
    return figure


def _quantity(estimates: Estimates) -> str:
    own = estimates._title.partition(", ")[0]
    return shortened(
        estimates._scale.replace("_", " ") if estimates._scale else own[0].lower() + own[1:], 44
    )


def _draw_forest(
    axes: Axes, table: pd.DataFrame, cells: pd.DataFrame, estimates: Estimates
) -> None:
    names = [", ".join(map(str, key)) for key in cells.itertuples(index=False)]
    draw_points(
        axes,
        table.set_axis(names),
        _quantity(estimates),
        False,
        _MOST_NAMED,
    )
    axes.set_ylabel(shortened(", ".join(cells), _TITLE_WIDTH) * (len(names) > 1))
    if estimates._scale:
        axes.axvline(estimates._null, color=GREY, linewidth=0.8, zorder=0)
    if estimates._null and table[["estimate", "lower"]].min(axis=None) > 0:
        axes.set_xscale("log")
        if np.ptp(np.log10(axes.get_xlim())) < 1:
            axes.xaxis.set_major_locator(MaxNLocator(6))
        elif np.ptp(np.log10(axes.get_xlim())) < 3:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())


def _is_curve(levels: pd.Index) -> bool:
    return levels.dtype.kind in "fM" and len(levels) > _MOST_POINTS


def _draw_lines(axes: Axes, table: pd.DataFrame, cells: pd.DataFrame) -> None:
    """Draw the first column along the axis, and a line for each value of any second."""
    (name, x), *others = cells.items()
    levels, lines, names = x.cat.categories, [], []
    by = others[0][1] if others else pd.Series(pd.Categorical([""] * len(x)), x.index)
    for j, label in enumerate(by.cat.categories):
        own = x[by == label]
        if _is_curve(levels):
            values = table.loc[own.index].set_axis(own.to_numpy()).sort_index()
            lines += axes.plot(values.index, values["estimate"], color=f"C{j}")
            axes.fill_between(
                values.index,
                values["lower"],
                values["upper"],
                color=f"C{j}",
                alpha=0.3,
                linewidth=0,
            )
        else:
            values, places = (
                table.loc[own.index],
                own.cat.codes + _DODGE * ((j + 0.5) / len(by.cat.categories) - 0.5),
            )
            lines += axes.plot(places, values["estimate"], "o-", color=f"C{j}", linewidth=1)
            axes.vlines(
                places, values["lower"], values["upper"], color=f"C{j}", linewidth=2, alpha=0.6
            )
        names.append(shortened(label))
    if not _is_curve(levels):
        texts = [shortened(f"{v:.4g}" if isinstance(v, float) else v, 20) for v in levels]
        is_crowded = sum(map(len, texts)) > 40
        axes.set_xticks(
            range(len(levels)),
            texts,
            rotation=45 * is_crowded,
            ha="right" if is_crowded else "center",
        )
    axes.set(xlabel=shortened(name))
    if others:
        axes.legend(lines, names, title=shortened(others[0][0]), frameon=False)
