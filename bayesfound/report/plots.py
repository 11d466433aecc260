"""One panel for each term: its curve and band, or its coefficients."""

import math
from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from bayesfound.errors import BayesfoundError
from bayesfound.fits.base import Fit
from bayesfound.terms.base import Sweep, Term

_MOST_LABELS = 16


def plot_terms(fit: Fit, names: str | Iterable[str] | None, prob: float) -> Figure:
    design = fit.spec.design
    labels = None if names is None else design.find(names, "plot")
    terms = [t for t in design.terms if t.width and (labels is None or t.label in labels)]
    if not terms:
        raise BayesfoundError("There is no term to draw besides the intercept. Use summary().")
    across = 2 if len(terms) == 4 else min(len(terms), 3)
    down = math.ceil(len(terms) / across)
    # A name such as "cost $ per $" must not be typeset as mathematics.
    with plt.rc_context({"text.parse_math": False}):
        figure = plt.figure(figsize=(max(6, 4.4 * across), 0.4 + 3.4 * down), layout="constrained")
        for position, term in enumerate(terms, 1):
            axes = figure.add_subplot(down, across, position, title=term.label)
            axes.spines[["top", "right"]].set_visible(False)
            if sweep := term.sweep(fit.spec.rows):
                _draw_sweep(axes, sweep, _contribution(fit, term, sweep, prob))
            else:
                _draw_points(axes, fit.summary(prob).loc[list(term.names)], "coefficient")
        figure.suptitle(f"Contributions to {design.response.text}, with {100 * prob:g}% intervals")
    return figure


def _contribution(fit: Fit, term: Term, sweep: Sweep, prob: float) -> pd.DataFrame:
    spec, place = fit.spec, fit.spec.design.positions[term.label]
    columns = np.zeros((len(sweep.x), spec.design.width))
    columns[:, place] = term.basis(sweep.inputs) if term.basis else sweep.inputs
    if sweep.centred:
        columns[:, place] -= spec.design.origin[place] + spec.factor[0, place] / spec.factor[0, 0]
    return fit.contrast(columns, prob)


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
