"""Pictures of `check()`: the residuals, and a classifier's calibration."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.table import sampled
from bayesfound.report.canvas import DOTS, GREY, canvas
from bayesfound.report.responses import draw_rootogram, draw_survival
from bayesfound.results.checks.distribution import calibration
from bayesfound.results.checks.findings import Checks

_TAIL_POINTS = 300
_FEWEST_FORECASTS = 3  # At one step of the calibration curve.


def plot_checks(checks: Checks) -> Figure:
    own = checks.examined
    if own is None or not own.response.family.is_normalised:
        raise BayesfoundError("This fit has no residuals to draw. See the checks' table.")
    normal, some = own.normal, sampled(len(own.table), DOTS)
    style = {"s": 12 if len(some) < 300 else 5, "alpha": 0.5, "linewidths": 0}
    limits = own.response.limits
    has_times, has_counts = (
        bool(own.cdf and limits and "time" in limits.parts),
        bool(own.cdf and own.counts),
    )
    with canvas(3 + has_times + has_counts, size=(3.7, 3.0)) as (figure, panel):
        if has_times:
            draw_survival(panel("Kaplan–Meier (steps) and the fit"), own)
        if has_counts:
            draw_rootogram(panel("Rootogram: bars should end at 0"), own)
        if own.forecasts:
            _draw_calibration(panel("Calibration"), *own.forecasts)
        else:
            _draw_quantiles(panel("Against the normal"), normal)
        for title, x, label in [
            ("Against the fit", own.level[some], "fitted value"),
            ("In the rows' order", some, "row"),
        ]:
            axes = panel(title)
            axes.axhline(0, color=GREY, zorder=0)
            axes.scatter(x, normal[some], **style)  # type: ignore[arg-type]
            axes.set(xlabel=label, ylabel="quantile residual")
    return figure


def _draw_quantiles(axes: Axes, normal: Array) -> None:
    ordered = np.sort(normal[np.isfinite(normal)])
    count = len(ordered)
    # Every point in the tails, and fewer between them.
    ends = np.geomspace(1, max(1, count / 2), _TAIL_POINTS).astype(int)
    ranks = np.unique(np.append(ends, count + 1 - ends))[:count]
    expected = special.ndtri((ranks - 0.5) / max(count, 1))
    band = [special.ndtri(special.betaincinv(ranks, count + 1 - ranks, q)) for q in (0.005, 0.995)]
    axes.fill_between(expected, band[0], band[1], color="0.9", linewidth=0)
    axes.plot(expected, ordered[ranks - 1], ".", markersize=4)
    axes.set(xlabel="normal quantile", ylabel="quantile residual")


def _draw_calibration(axes: Axes, outcomes: Array, chances: Array) -> None:
    axes.axline((0, 0), slope=1, color=GREY, zorder=0)
    for own in map(calibration, outcomes, chances, strict=True):
        weights, expected, seen, variances = own[own[:, 0] >= _FEWEST_FORECASTS].T
        errors = 2 * np.sqrt(variances) / weights
        axes.errorbar(
            expected / weights, seen / weights, errors, marker="o", markersize=4, linewidth=1
        )
    axes.set(xlabel="held-out probability", ylabel="share that happened")
