"""The public names that fitting a formula does not need, which are imported on first use.

`load` is among them because a file may hold any kind of fit.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from bayesfound.api.plots import method
from bayesfound.io.netcdf import load
from bayesfound.learners.agreement import Agreement, map_vs_mcmc
from bayesfound.learners.averaging import average
from bayesfound.learners.comparison import compare
from bayesfound.learners.decomposition import Decomposition, bias_variance
from bayesfound.learners.local import local
from bayesfound.learners.neighbours import knn
from bayesfound.learners.risk import risk
from bayesfound.programs.fits import ProgramFit
from bayesfound.programs.program import Program
from bayesfound.programs.smooth import Smooth

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = [
    "Program",
    "Smooth",
    "average",
    "bias_variance",
    "compare",
    "knn",
    "load",
    "local",
    "map_vs_mcmc",
    "risk",
]


@method(ProgramFit, "plot")
def _plot_program(self: ProgramFit, *, prob: float = 0.95) -> "Figure":
    """Draw each smooth's curve, and the estimates and intervals of the other sites."""
    from bayesfound.report.plots import plot_sites

    return plot_sites(self, prob)


@method(ProgramFit, "report")
def _report_program(self: ProgramFit, path: str | os.PathLike[str], data: object = None) -> Path:
    """Write one self-contained HTML page. `data` holds the arguments for held-out rows."""
    from bayesfound.report.page import write_report

    return write_report(self, path, data)


@method(Agreement, "plot")
def _plot_agreement(self: Agreement) -> "Figure":
    """Draw each mode's interval over its posterior's, in posterior standard deviations."""
    from bayesfound.report.agreement import plot_agreement

    return plot_agreement(self)


@method(Decomposition, "plot")
def _plot_tradeoff(self: Decomposition, axes: "Axes | None" = None) -> "Figure":
    """Draw the risk and its parts against the learners' complexity, and return the figure."""
    from bayesfound.report.tradeoff import plot_tradeoff

    return plot_tradeoff(self, axes)
