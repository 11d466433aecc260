"""Further starts for a likelihood that is not log-concave.

Such a likelihood can explain some rows away: as outliers, or as rows with much noise. Each choice
of rows has its own mode, and the one that least squares leads to need not be the best.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.inference.laplace.method import Laplace
from bayesfound.inference.laplace.robust import (
    RobustFit,
    distinct,
    outlyingness,
    robust_fits,
    subset_fits,
)
from bayesfound.inference.optimise import Expansion, maximise
from bayesfound.inference.rows.passes import RowPass
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.latent_model import LatentModel

_SAMPLED_ROWS, _SAMPLED_PER_COLUMN = 400, 10
_ROWS_FOR_EACH_COLUMN = 4
_MOST_COLUMNS = 300
_MOST_STARTS = 4  # Each is climbed in full.
_NOISE_COLUMNS = 3
_NOISE_STEPS, _NOISE_TOLERANCE = 25, 0.05
_PARAMETER_GAIN = 0.5  # A start needs the family's parameters only roughly.
_SCREENED_ROWS = 20_000
_FAR = 7.0  # In median distances from the median: nearly five sds of a normal.


class RobustSearch:
    """Robust fits of the linked response to the mean's linear columns, on a sample of the rows.

    The smooths and the groups stay as they are in `latent`.
    """

    def __init__(self, model: LatentModel, latent: Array) -> None:
        self.coordinates = _linear_coordinates(model)
        self._latent, count = (
            latent,
            max(_SAMPLED_ROWS, _SAMPLED_PER_COLUMN * len(self.coordinates)),
        )
        rows = model.rows.sample(count)
        rows = rows.take(rows.shuffled())
        columns = model.matrix.columns(rows)
        self._columns, self._counts = (
            columns.dense[0][:, self.coordinates],
            model.response.counts(rows),
        )
        self._fitted = self._columns @ latent[self.coordinates]
        linked = model.family.linked(model.response.observed(rows), model.response.precisions(rows))
        self._targets = linked - columns.predictors(latent)[0] + self._fitted
        self._noise_columns = [
            column
            for dense, layout in zip(columns.dense[1:], model.layouts[1:], strict=True)
            for column in dense[:, : len(layout.order)].T
            if np.ptp(column) > 1e-9
        ]

    def fits(self) -> list[RobustFit]:
        if not 0 < len(self.coordinates) <= min(_MOST_COLUMNS, len(self._targets) // 2):
            return []
        return robust_fits(self._columns, self._targets, self._counts)

    def others(self) -> list[RobustFit]:
        """Return the fits that are far from the present one."""
        fits = self.fits()
        # A formula for the noise can also give up on either end of one of its columns.
        halves = [
            side * column <= np.median(side * column)
            for column in self._noise_columns[:_NOISE_COLUMNS]
            for side in (1, -1)
        ]
        if fits and halves:
            fits += subset_fits(self._columns, self._targets, self._counts, np.array(halves))
        return distinct([fit for fit in fits if fit.is_apart_from(self._fitted)])[:_MOST_STARTS]

    def latent(self, fit: RobustFit) -> Array:
        latent = self._latent.copy()
        latent[self.coordinates] = fit.coefficients
        return latent


def other_starts(
    space: UnconstrainedSpace, passes: RowPass, found: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield θ and a latent vector for each place, far from a mode, where another may be."""
    model, search = space.model, RobustSearch(space.model, found)
    for fit in search.others():
        latent, hyperparameters = search.latent(fit), space.hyperparameters(space.typical)
        for block in model.penalised:  # No prior may pull it away before the scales have moved.
            size = np.abs(latent[block.latent]).max()
            hyperparameters[block.hyperparameters[0]] = max(
                hyperparameters[block.hyperparameters[0]], size
            )
        if model.family.has_noise and model.family.free[:1] == model.family.parameters[:1]:
            hyperparameters[0] = fit.sd
        theta = space.inside(space.theta(hyperparameters))
        if model.family.modelled:
            latent = _with_noise_fitted(space, passes, theta, latent)
        yield _with_parameters_fitted(space, passes, theta, latent), latent


def start_without_far_rows(laplace: Laplace, tolerance: float) -> Iterator[tuple[Array, Array]]:
    """Yield θ and the latent vector at the mode without the rows far out in a group's slope.

    A group's own slope can bend to such a row, which hides it from `RobustSearch`.
    """
    model = laplace.space.model
    if not any(term.predictor == 0 for term in model.indexed):
        return
    rows = model.rows.sample(_SCREENED_ROWS)
    if (is_far := outlyingness(model.matrix.columns(rows).values[0]) > _FAR).any():
        with suppress(BayesfoundError):  # The other rows need not have a mode.
            near = UnconstrainedSpace(
                replace(model, rows=rows.take(~is_far)), laplace.space.sampling
            )
            own = Laplace(near, None, laplace.tolerance)
            for mode in own.modes(tolerance)[:1]:
                yield mode.point, own.settled(mode.point).latent


def _linear_coordinates(model: LatentModel) -> list[int]:
    """Return the mean's unpenalised coordinates, and its shrunken columns' if rows are enough."""
    (predictor, layout, _), free = model.parts[0], list(range(len(model.layouts[0].order)))
    named = {term.label for term in predictor.design.terms if term.coef_names}
    shrunken = [j for b in layout.penalised if b.term in named for j in np.r_[b.latent].tolist()]
    most = min(_MOST_COLUMNS, len(model.rows) // _ROWS_FOR_EACH_COLUMN)
    return free + shrunken if len(free) + len(shrunken) <= most else free


def _with_noise_fitted(
    space: UnconstrainedSpace, passes: RowPass, theta: Array, latent: Array
) -> Array:
    """Take damped scoring steps in the other parameters' predictors, from 0, with the mean held."""
    model, is_noise = (
        space.model,
        np.arange(space.model.latent.size) >= space.model.parts[0][2].stop,
    )
    for term in model.indexed:
        is_noise[term.latent] = term.predictor > 0
    latent = np.where(is_noise, 0, latent)
    for _ in range(_NOISE_STEPS):
        marginal = passes.working_marginal(space, latent, theta)
        step = is_noise * (marginal.to_latent(marginal.conditional(theta).mean) - latent)
        change = passes.reach(step).max()
        if not _NOISE_TOLERANCE < change < np.inf:
            break
        latent = latent + step / max(1.0, change)
    return latent


def _with_parameters_fitted(
    space: UnconstrainedSpace, passes: RowPass, theta: Array, latent: Array
) -> Array:
    """Maximise the likelihood in the family's free parameters, with the coefficients held."""
    to_theta = space.spread[:, : len(space.model.family.free)]

    def expand(point: Array) -> Expansion:
        rows = passes.expand(latent, space.parameters(point), None)
        if not np.isfinite(rows.value):
            return Expansion.impossible(point)
        return Expansion(
            point, rows.value, to_theta @ rows.slope, to_theta @ rows.curvature @ to_theta.T
        )

    if not space.is_family.any():
        return theta
    lower, upper = space.family_bounds(theta)
    return maximise(expand, theta, (lower, np.minimum(upper, theta + 1)), _PARAMETER_GAIN).point
