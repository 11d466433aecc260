"""One effect in one panel: curves, a surface or points, with the data behind them."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from bayesfound.base.arrays import Array
from bayesfound.report.canvas import GREY, draw_points, shortened

_BINS = 25
_MOST_NAMED = 10
_ROWS_PER_BIN = 8
_MOST_POINTS = 4  # More values, if evenly spaced, are a curve.
_UNEVENNESS = 1e-2


def is_continuous(level: pd.Index) -> bool:
    return level.dtype.kind in "fiuM" and level.nunique() > _MOST_POINTS and _is_even(level)


def _is_even(level: pd.Index) -> bool:
    steps = np.diff(_numbers(level.unique()))
    return bool(np.ptp(steps) < _UNEVENNESS * steps.max())


def _numbers(values: pd.Index | pd.Series) -> Array:
    array = values.to_numpy()
    return (array.astype("datetime64[ms]") if array.dtype.kind == "M" else array).astype(float)


def draw_effect(
    axes: Axes, values: pd.DataFrame, quantity: str, dots: pd.DataFrame | None, is_term: bool
) -> None:
    """Draw what ``effect()`` returned.

    `dots` has a row for each observation, with a column for each level of the index and then its
    value and weight. For a term the value is a residual, and the curve is added to it.
    """
    index = values.index
    levels = [index.get_level_values(i) for i in range(index.nlevels)]
    varied = [level for level in levels[:-1] if level.nunique() > 1]
    if not is_continuous(levels[-1]):
        names = [", ".join(map(str, key)) for key in zip(*varied, levels[-1], strict=True)]
        draw_points(axes, values.set_axis(names), quantity, zero=is_term)
    elif varied and is_continuous(varied[-1]):
        first = values.iloc[: levels[-1].nunique() * varied[-1].nunique()]
        _draw_surface(axes, first, levels[-1].unique(), varied[-1].unique(), quantity, dots)
    else:
        _draw_curves(axes, values, levels[-1], varied, dots, is_term)
        axes.set(xlabel=shortened(levels[-1].name), ylabel=quantity)
    if levels[-1].dtype.kind == "M" and is_continuous(levels[-1]):
        axes.xaxis.set_major_locator(locator := AutoDateLocator(maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def _draw_curves(
    axes: Axes,
    values: pd.DataFrame,
    x: pd.Index,
    varied: list[pd.Index],
    dots: pd.DataFrame | None,
    is_term: bool,
) -> None:
    count, lines, names = x.nunique(), [], []
    for start in range(0, len(values), count):
        curve, line, own = values.iloc[start : start + count], x[:count], dots
        for level in varied if dots is not None else ():
            own = own[own[level.name] == level[start]]  # type: ignore[index]
        if own is not None and len(own) and varied:  # A level's curve stops where its rows do.
            places, seen = _numbers(line), _numbers(own[x.name])
            reach = places[1] - places[0]
            is_seen = (places > seen.min() - reach) & (places < seen.max() + reach)
            curve, line = curve[is_seen], line[is_seen]
        lines += axes.plot(line, curve["estimate"])
        names.append(shortened(", ".join(str(level[start]) for level in varied)))
        color = lines[-1].get_color()
        axes.fill_between(line, curve["lower"], curve["upper"], color=color, alpha=0.3, linewidth=0)
        if own is not None and len(own):
            _draw_dots(
                axes, own, x.name, line, curve["estimate"] * is_term, color if varied else "0.4"
            )
    if 1 < len(lines) <= _MOST_NAMED:
        axes.legend(lines, names, frameon=False)
    if is_term:
        axes.axhline(0, color=GREY, linewidth=0.8, zorder=0)


def _draw_dots(
    axes: Axes, dots: pd.DataFrame, name: object, line: pd.Index, base: pd.Series, color: object
) -> None:
    """Rows that have weights say little one by one, and are averaged in bins."""
    x, (y, weights) = _numbers(dots[name]), dots.iloc[:, -2:].to_numpy(float).T
    y = y + np.interp(x, _numbers(line), base)
    if not np.isnan(weights).any():
        count = min(_BINS, 1 + len(x) // _ROWS_PER_BIN)
        edges = np.quantile(x, np.linspace(0, 1, count + 1)[1:-1])
        bins = np.searchsorted(edges, x)
        totals = np.bincount(bins, weights)
        x, y = (np.bincount(bins, weights * v)[totals > 0] / totals[totals > 0] for v in (x, y))
    places = x.astype("datetime64[ms]") if line.dtype.kind == "M" else x
    is_few = len(x) <= 200
    style = {"s": 12 if is_few else 4, "alpha": 0.6 if is_few else 0.25, "linewidths": 0}
    axes.scatter(places, y, color=color, zorder=0.5, rasterized=not is_few, **style)  # type: ignore[arg-type]


def _draw_surface(
    axes: Axes,
    values: pd.DataFrame,
    x: pd.Index,
    y: pd.Index,
    quantity: str,
    dots: pd.DataFrame | None,
) -> None:
    """Colour the estimate, and veil it where its interval holds zero."""
    estimate, lower, upper = (
        values[key].to_numpy().reshape(len(y), -1) for key in ("estimate", "lower", "upper")
    )
    mesh = axes.pcolormesh(x, y, estimate, cmap="RdBu_r", norm=CenteredNorm(), shading="gouraud")
    axes.figure.colorbar(mesh, label=f"{quantity} (hatched: may be 0)")
    veil = axes.contourf(x, y, lower * upper, [-np.inf, 0], colors="none", hatches=["//"])
    veil.set(edgecolor="0.6", linewidth=0, hatch_linewidth=0.5)
    if dots is not None:
        axes.scatter(dots[x.name], dots[y.name], s=2, color="black", alpha=0.25, linewidths=0)
    axes.set(xlabel=shortened(x.name), ylabel=shortened(y.name))
