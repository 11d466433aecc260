"""Plots and reports are functions of results. Here they become the results' methods.

Each imports its pictures when it is called, since Matplotlib takes a while to load.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayesfound.base.errors import require_share
from bayesfound.results.checks.findings import Checks
from bayesfound.results.estimands.estimates import Estimates
from bayesfound.results.prediction.forecaster import Forecaster

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def method[Function: Callable[..., Any]](owner: type, name: str) -> Callable[[Function], Function]:
    def attach(function: Function) -> Function:
        function.__name__, function.__qualname__ = name, f"{owner.__name__}.{name}"
        setattr(owner, name, function)
        return function

    return attach


@method(Forecaster, "plot")
def _plot_fit(
    self: Forecaster,
    terms: str | Iterable[str] | None = None,
    *,
    prob: float = 0.95,
    kind: str | None = None,
) -> "Figure":
    """Draw a panel for each term or column, with its band and its data, and return the figure.

    `kind` is ``"term"`` (a model's default), ``"mean"`` for the averaged prediction along
    each column, or ``"boundary"`` for the prediction over two columns.
    """
    from bayesfound.report.plots import plot_fit

    return plot_fit(self._at_hand, terms, require_share("prob", prob), kind)


@method(Forecaster, "report")
def _report_fit(self: Forecaster, path: str | os.PathLike[str], data: object = None) -> Path:
    """Write one self-contained HTML page, verdict first. `data` gives held-out rows."""
    from bayesfound.report.page import write_report

    return write_report(self._at_hand, path, data)


@method(Checks, "plot")
def _plot_checks(self: Checks) -> "Figure":
    """Draw the residuals and, for a classifier, its calibration."""
    from bayesfound.report.residuals import plot_checks

    return plot_checks(self)


@method(Estimates, "plot")
def _plot_estimates(
    self: Estimates, prob: float = 0.95, simultaneous: bool = False, *, kind: str | None = None
) -> "Figure":
    """Draw a ``"forest"`` or an ``"interaction"`` plot, and return the figure.

    By default means by several columns, or along a number, get the latter.
    """
    from bayesfound.report.estimates import plot_estimates

    return plot_estimates(self, prob, simultaneous, kind)
