"""A prediction over two columns: a classifier's decision boundary, or a regression's surface."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from bayesfound.data.table import Table, as_given
from bayesfound.report.canvas import shortened
from bayesfound.results.estimands.grid import Domain, Grid
from bayesfound.results.prediction.forecaster import Forecaster

_SIDE = 70
_DOTS = 1000


def draw_boundary(axes: Axes, fit: Forecaster, columns: Sequence[str]) -> None:
    """Any other column is held at its median or its commonest level, in a typical group."""
    rows = fit._all_rows
    domain, some = Domain(rows, ()), rows.sample(_DOTS)
    at = {
        name: np.linspace(rows.keys(name).min(), rows.keys(name).max(), _SIDE) for name in columns
    }
    lines = [as_given(at[name], rows.types[name]) for name in columns]
    points = Grid.over(domain, columns, (), {}, dict(zip(columns, lines, strict=True))).points
    typical = {name: _typical(rows, name) for name in fit._variables if name not in columns}
    held = {name: rows.columns[name][np.full(len(points), row)] for name, row in typical.items()}
    table = Table({**points.columns, **held}, rows.types, points.index)
    x, y = (as_given(some.columns[name], rows.types[name]) for name in columns)
    style = {"s": 14 if len(some) < 400 else 7, "edgecolors": "white", "linewidths": 0.3}
    if fit._response.classes:
        chances = fit._chances(table, groups="zero")
        values = chances.to_numpy().reshape(_SIDE, _SIDE, -1)
        colors = np.array([to_rgb(f"C{k}") for k in range(values.shape[2])])
        # Each class tints the plane in proportion to its probability.
        axes.pcolormesh(*lines, np.nan_to_num(1 - 0.45 * (1 - values @ colors), nan=1).clip(0, 1))
        if not fit._has_probabilities:
            margin = fit.predict(table, groups="zero")["estimate"].to_numpy().reshape(_SIDE, -1)
            values = np.dstack([-margin, margin])
        for k, label in enumerate(chances.columns):
            lead = values[..., k] - np.delete(values, k, axis=2).max(axis=2)
            if np.nanmin(lead) < 0 < np.nanmax(lead):
                axes.contour(*lines, lead, [0], colors="black", linewidths=1)
            own = fit._codes(some) == k
            axes.scatter(x[own], y[own], color=colors[k], **style)  # type: ignore[arg-type]
            axes.collections[-1].set_label(f" {shortened(label)}")
        if len(colors) <= 10:
            axes.legend(fontsize="small", framealpha=0.8)
    else:
        estimate = fit.predict(table, groups="zero")["estimate"].to_numpy().reshape(_SIDE, -1)
        mesh = axes.pcolormesh(*lines, estimate, shading="gouraud")
        axes.scatter(x, y, c=fit._response.observed(some), norm=mesh.norm, **style)  # type: ignore[arg-type]
        axes.figure.colorbar(mesh, label=shortened(fit._response.expression.text))
    axes.set(xlabel=shortened(columns[0]), ylabel=shortened(columns[1]))


def _typical(rows: Table, name: str) -> int:
    """Return a row with the column's typical value."""
    keys = rows.keys(name)
    if isinstance(rows.columns[name], pd.Categorical):
        return int(np.argmax(keys == np.bincount(keys).argmax()))
    return int(np.argpartition(keys, len(keys) // 2)[len(keys) // 2])
