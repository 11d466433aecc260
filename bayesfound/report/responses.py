"""The responses beside what the fit expects: a rootogram, or survival curves."""

import numpy as np
from matplotlib.axes import Axes

from bayesfound.base.arrays import Array
from bayesfound.data.table import sampled
from bayesfound.report.canvas import GREY, shortened
from bayesfound.results.checks.residuals import Residuals

_ROWS = 1000  # That the expected values are averaged over.
_MOST_COUNTS, _SHOWN_SHARE = 40, 0.995
_TIMES, _RISK_GROUPS, _FEWEST_IN_GROUP = 60, 3, 20


def draw_rootogram(axes: Axes, residuals: Residuals) -> None:
    """Hang each count's bar from its expected frequency, so that a misfit shows at 0."""
    assert residuals.cdf is not None
    observed = residuals.response.observed(residuals.table)
    top = np.quantile(observed, _SHOWN_SHARE, method="higher")
    step = 1 + top // _MOST_COUNTS
    edges = np.arange(0, top + step + 1, step)
    chances = residuals.cdf(sampled(len(observed), _ROWS), edges - 1).mean(axis=0)
    expected = np.sqrt(len(observed) * np.diff(chances).clip(0))
    seen, middles = np.sqrt(np.histogram(observed, edges - 0.5)[0]), edges[:-1] + (step - 1) / 2
    axes.bar(middles, seen, 0.85 * step, expected - seen, color=GREY)
    axes.plot(middles, expected, "o-", markersize=3)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xlabel="count", ylabel="√frequency")


def draw_survival(axes: Axes, residuals: Residuals) -> None:
    """Draw Kaplan and Meier's steps, and the fit's curve for the same rows at risk.

    The rows are split into thirds by their fitted means, if they are many enough.
    """
    assert residuals.cdf is not None
    given, level = residuals.response.given(residuals.table, with_censoring=True), residuals.level
    stop, is_event = given["from"], given["to"] < np.inf
    start = given.get("entry", np.full(len(stop), -np.inf))
    count = _RISK_GROUPS if len(stop) >= _RISK_GROUPS * _FEWEST_IN_GROUP else 1
    groups = np.searchsorted(np.quantile(level, np.arange(1, count) / count, method="lower"), level)
    for j, group in enumerate(np.unique(groups)):
        rows = np.flatnonzero(groups == group)
        first, colour = min(0, stop.min()), f"C{j}"
        times, left = kaplan_meier(start[rows], stop[rows], is_event[rows])
        axes.step(
            [first, *times, stop[rows].max()],
            [1, *left, np.append(1, left)[-1]],
            where="post",
            color=colour,
            linewidth=0.8,
        )
        some, grid = rows[sampled(len(rows), _ROWS)], np.linspace(first, stop[rows].max(), _TIMES)
        survival = np.maximum(1 - residuals.cdf(some, grid), 1e-300)
        at_risk = (start[some, None] < grid[1:]) & (stop[some, None] >= grid[:-1])
        lost = (at_risk * (1 - survival[:, 1:] / survival[:, :-1])).sum(axis=0) / np.maximum(
            at_risk.sum(axis=0), 1
        )
        axes.plot(grid, np.append(1, np.cumprod(1 - lost)), color=colour, linewidth=2, alpha=0.6)
    axes.set(xlabel=shortened(residuals.response.value.text), ylabel="share left", ylim=(0, 1.02))


def kaplan_meier(start: Array, stop: Array, is_event: Array) -> tuple[Array, Array]:
    """Return the events' times, and the share that is left after each."""
    times, events = np.unique(stop[is_event], return_counts=True)
    at_risk = np.searchsorted(np.sort(start), times) - np.searchsorted(np.sort(stop), times)
    return times, np.cumprod(1 - events / at_risk)
