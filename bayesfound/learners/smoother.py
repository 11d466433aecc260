"""What neighbours and local regression share: each prediction is a weighted sum of responses."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, require_choice, require_share
from bayesfound.base.runtime import computing
from bayesfound.data.table import Table
from bayesfound.formula.expressions import columns_in
from bayesfound.learners.effects import smoothed_curves
from bayesfound.learners.sample import Sample
from bayesfound.linalg.kernels import row_hashes
from bayesfound.results.checks.residuals import Residuals, measurements
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.grid import Grid
from bayesfound.results.estimands.population import Population
from bayesfound.results.estimands.question import Prediction, Reads
from bayesfound.results.fits.loo import Loo, by_group, group_codes
from bayesfound.results.prediction.forecaster import Forecaster, indicator_summary, summary_frame
from bayesfound.results.prediction.weighted import Discrete, Request, student_grid
from bayesfound.results.student import log_student

_NOISE_ROWS = 1000
_REFITTING = "refitting, with the smoothing held fixed"
_EDF_ROWS = 20_000
_HASHED_COLUMNS = 8


class Smoother(Forecaster):
    """The estimate is Σ wᵢyᵢ, with sd σ‖w‖. That counts the noise, and not the smoothing's bias.

    σ comes from leave-one-out errors. For classes, y is each class's indicator.
    """

    def __init__(self, sample: Sample) -> None:
        self._sample, self._response, self._rows = sample, sample.response, sample.rows
        self._points, self._targets = (
            sample.points(sample.rows),
            sample.response.targets(sample.rows).T,
        )

    @abstractmethod
    def _smooth(self, points: Array, targets: Array, own: Array | None) -> tuple[Array, Array]:
        """Return Σ wᵢ·targetsᵢ, shape (rows, columns), and ‖w‖². `own` rows are left out."""

    @abstractmethod
    def _describe(self) -> str: ...

    @abstractmethod
    def _leverages(self, own: Array) -> Array:
        """Return the weight that each of these training rows has in its own fitted value."""

    @abstractmethod
    def _refitted(self, sample: Sample) -> Smoother:
        """Return the fit to other rows, with the same amount of smoothing."""

    def _check_reach(self, points: Array, index: pd.Index) -> None:
        """Warn of points about which the training rows say nothing."""

    @cached_property
    def _labels(self) -> pd.Index | None:
        """Whole numbers can be classes too, if there are few."""
        return self._response.labels(self._rows, limits.CLASSES)

    @property
    def edf(self) -> pd.Series:
        """The trace of the matrix that takes the responses to the fitted values."""
        own = self._some_rows(_EDF_ROWS)
        with computing(0):
            total = len(self._rows) * self._leverages(own).mean()
        return pd.Series({" + ".join(self._sample.names): total}, name="edf")

    def predict(
        self, data: object = None, *, kind: str = "mean", prob: float = 0.95, **options: Any
    ) -> pd.DataFrame:
        """Return an estimate, sd and central interval for each row, as a model's fit does.

        For classes the estimate is a share of the vote, with Wilson's interval.
        """
        _check_request(kind, options)
        prob, (table, complete) = require_share("prob", prob), self._sample.table(data)
        estimate, squares = self._at(table, complete, self._targets)
        if not self._response.classes:
            sd = self._sd(estimate, squares, kind)
            reach = special.stdtrit(self._freedom, (1 + prob) / 2) * sd
            summary = np.dstack([estimate, sd, estimate - reach, estimate + reach])
        elif kind == "observation":
            summary = indicator_summary(estimate, prob)
        else:
            room = special.ndtri((1 + prob) / 2) ** 2 * squares[None]
            reach = np.sqrt(room * estimate * (1 - estimate) + room**2 / 4)
            ends = [
                ((estimate + room / 2 + side * reach) / (1 + room)).clip(0, 1) for side in (-1, 1)
            ]
            summary = np.dstack([estimate, self._sd(estimate, squares, kind), *ends])
        return summary_frame(summary, table.index, self._response.many_classes)

    def log_density(self, data: object = None) -> pd.Series:
        """Return the log predictive density of each row's response; NaN if a value is missing."""
        table, complete = self._sample.table(data, with_response=True)
        estimate, squares = self._at(table, complete, self._targets)
        values, observed = (
            np.full(len(table), np.nan),
            self._response.observed(table.take(complete)),
        )
        values[complete] = self._log_density(observed, estimate[:, complete], squares[complete])
        return pd.Series(values, table.index, name="log_density")

    def loo(self, group: object = None) -> Loo:
        """Return exact leave-one-out scores, with the amount of smoothing and σ held fixed.

        With `group`, a column's name or a label for each row, it refits without each group.
        """
        if group is not None:
            codes, groups = group_codes(self._rows, group)
            totals = [
                self._refitted(replace(self._sample, rows=self._rows.take(codes != code)))
                .log_density(self._rows.take(codes == code))
                .sum(skipna=False)
                for code in range(len(groups))
            ]
            held_out = by_group(np.array(totals), groups)
            return Loo.pointwise(held_out, self.log_density().sum(), _REFITTING)
        scores = self._log_density(self._response.observed(self._rows), *self._left_out)
        by_row = np.column_stack([scores, self.log_density()])
        return Loo.of(self._response, self._rows, by_row, _REFITTING)

    def held_out(self) -> Array:
        return self._left_out[0]

    @property
    def _variables(self) -> tuple[str, ...]:
        return columns_in(*(encoding.expression for encoding in self._sample.encodings))

    def _prediction(self, kind: str, **options: Any) -> Prediction:
        require_choice("kind", kind, ("mean",))
        _check_request(kind, options)

        def predict(table: Table) -> tuple[Array, Array]:
            estimate, squares = self._at(table, np.ones(len(table), bool), self._targets)
            return estimate, self._sd(estimate, squares, kind)

        def evaluate(grid: Grid, population: Population) -> Curves:
            names, rows = (
                {*self._variables, *population.weights, *population.within},
                population.rows,
            )
            rows = replace(rows, columns={x: own for x, own in rows.columns.items() if x in names})
            return smoothed_curves(predict, self._freedom, grid, replace(population, rows=rows))

        return Prediction(
            f"{'share' if self._response.classes else 'mean'} of {self._response.expression.text}",
            self._variables,
            lambda _: Reads(self._variables),
            evaluate,
            self._sample.factors,
            self._response.many_classes,
        )

    def _examine(self, data: object = None) -> Residuals:
        """The training rows' residuals are those from leaving each one out."""
        table = self._sample.table(data, with_response=True)[0].complete()
        is_whole = np.ones(len(table), bool)
        estimate, squares = (
            self._left_out if data is None else self._at(table, is_whole, self._targets)
        )
        targets, forecasts = self._response.targets(table), None
        if self._response.classes:
            forecasts = targets, self._softened(estimate, squares)
            chances, codes = self._as_chances(forecasts[1]), self._codes(table)
            upto = np.vstack([0 * chances[:1], chances.cumsum(axis=0)])
            ranks, scores = (
                np.take_along_axis(upto, np.array([codes, codes + 1]), 0),
                targets - estimate,
            )
        else:
            with np.errstate(all="ignore"):
                scores = (targets - estimate) / self._sd(estimate, squares, "observation")
            ranks = np.tile(special.stdtr(self._freedom, scores), (2, 1))
        inputs = measurements(table, self._variables, self._sample.factors)
        return Residuals(
            self._response,
            table,
            inputs,
            estimate,
            np.nan_to_num(scores),
            ranks,
            forecasts=forecasts,
        )

    def _require_rows_removable(self) -> None:
        raise BayesfoundError(
            "Neighbours and local fits are made of their training rows, and cannot be saved "
            "without them. Save with data=True, or fit a Model."
        )

    def _chances(self, data: object = None, **options: Any) -> pd.DataFrame:
        _check_request("mean", options)
        assert self._labels is not None
        (table, complete), targets = self._sample.table(data), self._targets
        if not self._response.classes and len(self._labels) > 2:
            targets = 1.0 * (targets == self._labels.to_numpy(float)[None])
        shares = self._at(table, complete, targets)[0]
        return pd.DataFrame(
            self._as_chances(_as_shares(shares) if len(shares) > 1 else shares).T,
            table.index,
            self._labels,
        )

    def _request(self, data: object, kind: str, **options: Any) -> Request:
        _check_request(kind, options)
        table, complete = self._sample.table(data)
        estimate, squares = self._at(table, complete, self._targets)
        is_share = bool(self._response.classes)
        sd = self._sd(estimate, squares, kind)
        grid = student_grid(np.inf if is_share else self._freedom)[None, None]

        def discrete(part: slice) -> Discrete:
            values = estimate[:, part, None] + np.nan_to_num(sd[:, part, None] * grid)
            return Discrete.even(values.clip(0, 1) if is_share else values)

        return Request(table.index, discrete)

    def __repr__(self) -> str:
        facts = f"{len(self._rows):,} rows, edf {self.edf.sum():.1f}, "
        if not (classes := self._response.classes):
            facts += f"sigma {self.sigma:.4g}"
        elif self._response.many_classes is None:
            facts += f"the event is {self._response.expression.text} = {classes.values[1]}"
        else:
            facts += f"{len(classes.values)} classes"
        return "\n".join([self._describe(), facts, *self._sample.notes])

    @cached_property
    def sigma(self) -> float:
        """The noise's sd, from the leave-one-out errors of up to 1,000 rows. NaN for classes."""
        if self._response.classes or len(self._rows) < 2:
            return np.nan
        own = self._some_rows(_NOISE_ROWS)
        with computing(0):
            estimate, squares = self._smooth(self._points[own], self._targets, own)
        errors = np.square(self._targets[own] - estimate)[:, 0]
        is_known = ~np.isnan(errors)
        scaled = errors[is_known] / (1 + squares[is_known])
        return float(np.sqrt(scaled.mean())) if is_known.any() else np.nan

    @property
    def _freedom(self) -> float:
        return min(len(self._rows), _NOISE_ROWS) - 1.0

    @cached_property
    def _left_out(self) -> tuple[Array, Array]:
        with computing(0):
            estimate, squares = self._smooth(
                self._points, self._targets, np.arange(len(self._rows))
            )
        return _as_shares(estimate.T) if self._response.classes else estimate.T, squares

    def _some_rows(self, most: int) -> Array:
        """Return up to this many training rows, chosen by their values and not by their order."""
        if len(self._rows) <= most:
            return np.arange(len(self._rows))
        if self._sample.picks_by_rank:
            return self._rows.shuffled()[:most]
        leading = self._points[:, :_HASHED_COLUMNS]
        keys = row_hashes(np.column_stack([leading, self._response.observed(self._rows)]))
        return np.argsort(keys)[np.linspace(0, len(keys) - 1, most).astype(int)]

    def _at(self, table: Table, complete: Array, targets: Array) -> tuple[Array, Array]:
        """Return the estimates, shape (columns, rows), and ‖w‖²; NaN in incomplete rows."""
        estimate, squares = (
            np.full((targets.shape[1], len(table)), np.nan),
            np.full(len(table), np.nan),
        )
        if complete.any():
            part = table if complete.all() else table.take(complete)
            points = self._sample.points(part)
            with computing(0):
                self._check_reach(points, part.index)
                values, squares[complete] = self._smooth(points, targets, None)
            estimate[:, complete] = values.T
        return _as_shares(estimate) if self._response.classes else estimate, squares

    def _sd(self, estimate: Array, squares: Array, kind: str) -> Array:
        if not self._response.classes:
            return self.sigma * np.sqrt(squares + (kind == "observation"))[None]
        soft = self._softened(estimate, squares)
        return np.sqrt(soft * (1 - soft) * np.minimum(squares, 1)[None])

    def _softened(self, shares: Array, squares: Array) -> Array:
        """Add half a vote to each class, so that none is impossible."""
        return (shares + squares[None] / 2) / (1 + max(2, len(shares)) * squares[None] / 2)

    def _log_density(self, observed: Array, estimate: Array, squares: Array) -> Array:
        if not self._response.classes:
            with np.errstate(all="ignore"):
                (sd,) = self._sd(estimate, squares, "observation")
                return log_student(observed - estimate[0], sd, self._freedom)
        chances = self._as_chances(self._softened(estimate, squares))
        return np.log(chances[observed.astype(int), np.arange(len(observed))])


def _as_shares(estimate: Array) -> Array:
    """A local line through indicators can leave the range of a probability."""
    shares = estimate.clip(0, 1)
    return shares / shares.sum(axis=0, keepdims=True) if len(shares) > 1 else shares


def _check_request(kind: str, options: dict[str, Any]) -> None:
    """`groups` and `seed` change nothing, but let any fit stand in for another."""
    require_choice("kind", kind, ("mean", "observation"))
    for name in options.keys() - {"groups", "seed"}:
        raise BayesfoundError(f"Neighbours and local fits take no {name}. Remove it.")
