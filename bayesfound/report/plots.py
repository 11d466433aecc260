"""One panel for each term: its curve and band, or its coefficients."""

import math
from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from bayesfound.errors import BayesfoundError
from bayesfound.fits.base import Fit
from bayesfound.terms.base import Sweep
from bayesfound.terms.groups import Grouping

_MOST_LABELS = 16


def plot_terms(fit: Fit, names: str | Iterable[str] | None, prob: float) -> Figure:
    spec = fit.spec
    wanted = None if names is None else spec.find(names, "plot")
    panels = [
        (k, term)
        for k, predictor in enumerate(spec.predictors)
        for term in predictor.design.parts
        if (wanted is None or predictor.named(term.label) in wanted)
        and (isinstance(term, Grouping) or term.width)
    ]
    if not panels:
        raise BayesfoundError("There is no term to draw besides the intercept. Use summary().")
    effects = fit.group_effects(prob) if any(isinstance(t, Grouping) for _, t in panels) else None
    count = sum(len(term.effects) if isinstance(term, Grouping) else 1 for _, term in panels)
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    # A name such as "cost $ per $" must not be typeset as mathematics.
    with plt.rc_context({"text.parse_math": False}):
        figure = plt.figure(figsize=(max(6, 4.4 * across), 0.4 + 3.4 * down), layout="constrained")
        places = iter(range(1, count + 1))

        def panel(title: str) -> Axes:
            axes = figure.add_subplot(down, across, next(places), title=title)
            axes.spines[["top", "right"]].set_visible(False)
            return axes

        for k, term in panels:
            named = spec.predictors[k].named
            if isinstance(term, Grouping):
                for name in (named(f"{effect}|{term.factor}") for effect in term.effects):
                    _draw_points(panel(name), effects.loc[name].sort_values("estimate"), "effect")  # type: ignore[union-attr]
            elif sweep := term.sweep(spec.rows):
                draw = _draw_surface if sweep.second else _draw_sweep
                draw(panel(named(term.label)), sweep, fit.contribution(k, term, sweep, prob))
            else:
                table = fit.summary(prob).loc[list(map(named, term.names))]
                _draw_points(panel(named(term.label)), table, "coefficient")
        response, link = spec.response.expression.text, spec.family.link
        target = response if link == "identity" else f"{response} on the {link} scale"
        figure.suptitle(f"Contributions to {target}, with {100 * prob:g}% intervals")
    return figure


def _draw_surface(axes: Axes, sweep: Sweep, values: pd.DataFrame) -> None:
    """Colour the estimate, and veil it where its interval holds zero."""
    assert sweep.second is not None
    name, y = sweep.second
    estimate, lower, upper = (
        values[key].to_numpy().reshape(len(y), -1) for key in ("estimate", "lower", "upper")
    )
    mesh = axes.pcolormesh(
        sweep.x, y, estimate, cmap="RdBu_r", norm=CenteredNorm(), shading="gouraud"
    )
    axes.figure.colorbar(mesh, label="contribution (hatched: may be 0)")
    with plt.rc_context({"hatch.color": "0.6", "hatch.linewidth": 0.5}):
        axes.contourf(sweep.x, y, lower * upper, [-np.inf, 0], colors="none", hatches=["//"])
    axes.set(xlabel=sweep.axis, ylabel=name)


def _draw_sweep(axes: Axes, sweep: Sweep, values: pd.DataFrame) -> None:
    if sweep.x.dtype.kind not in "fM":
        _draw_points(axes, values.set_axis(sweep.x), "contribution")
        return
    groups = np.zeros(len(values)) if sweep.groups is None else sweep.groups
    levels, lines = pd.unique(groups), []
    for level in levels:
        x, curve = sweep.x[groups == level], values[groups == level]
        lines += axes.plot(x, curve["estimate"])
        color = lines[-1].get_color()
        axes.fill_between(x, curve["lower"], curve["upper"], color=color, alpha=0.25, linewidth=0)
    if 1 < len(levels) <= 10:
        axes.legend(lines, levels, frameon=False)
    if sweep.x.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    axes.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    axes.set(xlabel=sweep.axis, ylabel="contribution")


def _draw_points(axes: Axes, values: pd.DataFrame, quantity: str) -> None:
    rank, are_few = np.arange(len(values)), len(values) <= _MOST_LABELS
    axes.axvline(0, color="0.8", linewidth=0.8, zorder=0)
    axes.hlines(rank, values["lower"], values["upper"], linewidth=2 if are_few else 0.5)
    axes.plot(values["estimate"], rank, "o", markersize=5 if are_few else 1.5)
    shown = slice(None, None, math.ceil(len(values) / _MOST_LABELS))
    axes.set_yticks(rank[shown], [str(name) for name in values.index[shown]])
    axes.locator_params(axis="x", nbins=5)
    axes.set(xlabel=quantity, ylim=(len(values) - 0.5, -0.5))
