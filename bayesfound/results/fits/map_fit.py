"""The fit at the posterior's mode."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.base.runtime import computing
from bayesfound.inference.map import Mode
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.summaries import median_and_spread
from bayesfound.linalg.arrowhead import Covariance
from bayesfound.linalg.columns import Columns
from bayesfound.model.latent_model import LatentModel
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.fits.base import FEW_DRAWS, Fit
from bayesfound.results.fits.delta_method import DeltaMethod
from bayesfound.results.fits.disclosure import require_rows_hidden
from bayesfound.results.fits.evaluator import Evaluator, Form
from bayesfound.results.fits.loo import Loo, held_out_by_laplace
from bayesfound.results.fits.mode_intervals import (
    LEAST_FREEDOM,
    Noise,
    hyperparameter_summary,
    students_t,
)
from bayesfound.results.prediction.forecaster import SUMMARY_COLUMNS
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock, Rows
from bayesfound.results.prediction.weighted import student_grid
from bayesfound.results.student import log_student

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.utils import ELPDData

_CHAINS, _DRAWS = 4, 1000
_STORED_VALUES, _FEWEST_STORED = 2**20, 10  # A saved fit has draws only for ArviZ to read.
_WHOLE_LEVERAGE = 1 - 1e-10


@record("fit/map", "mode", derived="labels=_labels")
class MapFit(Fit):
    """The coefficients' mode, with the hyperparameters at the mode of their marginal posterior.

    Intervals condition on the hyperparameters. Under Gaussian noise they are Student-t with n − edf
    degrees of freedom, as in least squares; otherwise they are normal on the link's scale.
    `predict_draws` and `to_arviz` hold independent draws from that same approximation.
    """

    def __init__(self, mode: Mode) -> None:
        model = mode.model
        super().__init__(model, seed=0)
        self._mode, self._latent, self._edf = mode, mode.latent, mode.edf
        self._heading, self._remarks = "MAP fit", []
        self._freedom, self._widening = students_t(model, mode)
        self._hyper_draws = mode.hyperparameters[None].copy()
        self._covariance = Covariance.of_root(np.zeros((model.latent.size, 0)))
        if mode.covariance is None:
            self._freedom = np.nan
            self._remarks.append("The fit is not smooth, so it has no intervals. Use sample().")
            return
        self._covariance = mode.covariance.scaled(self._widening)
        if self._freedom < LEAST_FREEDOM:
            self._freedom = np.nan
            self._remarks.append("The fit passes through every row, so it has no intervals.")
            if not any(hyper.is_learned for hyper in model.hyperparameters[1:]):
                self._hyper_draws[0, 0] = np.nan

    def _stored(self) -> dict[str, object]:
        return {"mode": self._mode}

    def _require_rows_removable(self) -> None:
        require_rows_hidden(self._model, has_covariance=self._mode.covariance is not None)

    def _with_model(self, model: LatentModel) -> "MapFit":
        return MapFit(replace(self._mode, model=model))

    def loo(self, group: object = None) -> "Loo | ELPDData":
        """Return leave-one-out scores from the leverages, with the amounts of smoothing held.

        With `group`, a column's name or a label for each row, whole groups are left out.
        """
        self._model.family.require_probabilities("leave-one-out density")
        if self._mode.covariance is None:
            raise BayesfoundError(
                "A fit that is not smooth has no leverages for loo(). Use sample().loo()."
            )
        if group is not None:
            return self._left_out_groups(group)
        method = "leverages, with the amounts of smoothing held fixed"
        return Loo.of(self._response, self._rows, self._left_out[:, :3], method)

    def _left_out_scores(self) -> Array:
        """Return the training rows' `loo` scores, or NaN if the fit has none."""
        has_scores = self._mode.covariance is not None and self._has_probabilities
        return self._left_out[:, 0] if has_scores else np.full(len(self._rows), np.nan)

    def _chances(self, data: object = None, **options: Any) -> pd.DataFrame:
        if self._response.many_classes is None:
            return super()._chances(data, **options)
        quantity, rows, _ = self._asked(data, "mean", **options)  # Their intervals are slow.

        def plug_in(block: RowBlock) -> Array:
            return self._plug_in(block, quantity).T

        return pd.DataFrame(
            rows.map(plug_in, len(self._response.many_classes)), rows.table.index, self._labels
        )

    def held_out(self) -> Array:
        if self._mode.covariance is None:
            with computing(self._model.latent.dense_size):
                predictors = self._mode.cross_validated()
        else:
            predictors = self._left_out[:, 3:].T
        quantity = Quantity(self._model, "mean").at(self._hyper_draws[0], self._rows)
        return self._response.as_responses(quantity.of(predictors), self._rows)

    @cached_property
    def _left_out(self) -> Array:
        """Each training row's held-out and fitted scores, leverage and held-out predictors."""
        with computing(self._model.latent.dense_size):
            if self._model.family.is_quadratic:
                return Rows(self._model, self._rows).map(self._left_out_block, 4)
            return held_out_by_laplace(self._model, self._mode)

    def _left_out_block(self, block: RowBlock) -> Array:
        response, noise = self._model.response, self._noise
        (estimate,), (sd,) = self._moments(*block.given(self._hyper_draws[0]))
        precision = response.precisions(block.table)
        share = np.minimum(response.counts(block.table), 1)
        leverage = share * precision * (sd / noise) ** 2
        leverage[leverage > _WHOLE_LEVERAGE] = 1
        with np.errstate(divide="ignore", invalid="ignore"):
            residual = (response.transformed(block.table) - estimate) / (1 - leverage)
            variance = 1 / precision + (sd / noise) ** 2 / (1 - leverage)
            # σ is estimated again without the row, which is exact for least squares.
            lost = share * precision * residual**2 * (1 - leverage) / noise**2
            shrink = np.maximum(1 + (share - lost) / (self._freedom - share), 1e-16)
            scale = noise * np.sqrt(variance * shrink)
            held_out = log_student(residual, scale, self._freedom - share)
        held_out += response.log_jacobians(block.table)
        without = np.where(leverage < 1, estimate - leverage * residual, np.nan)
        return np.column_stack([held_out, self._log_density(block), leverage, without])

    @property
    def _noise(self) -> float:
        return self._widening * float(self._hyper_draws[0, 0])

    @property
    def _is_closed_form(self) -> bool:
        """Whether a new observation is Student-t."""
        return self._is_least_squares and self._model.family.is_mean_linked

    @property
    def _is_least_squares(self) -> bool:
        return self._model.family.is_quadratic and self._mode.covariance is not None

    @cached_property
    def _draws(self) -> Draws:  # type: ignore[override]
        return self._drawn(_DRAWS)

    def _drawn(self, length: int) -> Draws:
        model, rng, count = self._model, np.random.default_rng(self.seed), _CHAINS * length
        limits.check_array(
            count * model.latent.size, "Draws of this many effects", "Use sample(draws=)."
        )
        stretch = np.ones((count, 1))
        if self._freedom != np.inf and self._mode.covariance is not None:
            stretch = np.sqrt(self._freedom / rng.chisquare(self._freedom, (count, 1)))
        covariance, effects = self._covariance, model.latent.tail[0]
        shared = rng.standard_normal((count, covariance.shared.shape[1]))
        own = rng.standard_normal((effects, count, covariance.count // effects))
        noise = covariance.root_times(shared, own.swapaxes(0, 1).reshape(count, -1))
        hyperparameters = (
            np.where(model.supports.is_bounded, 1, self._widening * stretch) * self._hyper_draws
        )
        hyperparameters[:, model.width_places] = self._hyper_draws[:, model.width_places]
        if (root := self._mode.coupling) is not None:
            free = (
                model.family.unconstrained(self._hyper_draws[0]) + shared[:, -len(root) :] @ root.T
            )
            hyperparameters[:, : len(root)] = model.family.supports.constrained(free)
        draws = Draws.of(
            "laplace", _CHAINS, self._latent + stretch * noise, hyperparameters, *stretch.T[[0, 0]]
        )
        return replace(draws, statistics={})

    def _few_draws(self) -> Mixture:
        draws = self._drawn(FEW_DRAWS // _CHAINS)
        return Mixture(
            self._model,
            np.concatenate(draws.latent),
            np.concatenate(draws.hyperparameters),
            self.seed,
        )

    def _stored_groups(self, has_rows: bool) -> dict[str, "xr.Dataset"]:
        from bayesfound.results.fits.export import plain_groups

        length = int(
            np.clip(
                _STORED_VALUES // (_CHAINS * self._model.latent.size + 1), _FEWEST_STORED, _DRAWS
            )
        )
        return plain_groups(self._model, self._drawn(length), has_rows)

    @cached_property
    def _delta(self) -> DeltaMethod:
        noise = Noise(self._noise, self._freedom) if self._is_least_squares else None
        given = self._mode, self._hyper_draws[0], self._covariance, self._freedom, noise
        return DeltaMethod(*given, partial(self._mixture, self.seed), _CHAINS)

    def _curves(self, evaluate: Callable[[Evaluator], Array], form: Form) -> Curves:
        curves = self._delta.curves(evaluate, form, self.seed)
        return replace(curves, notes=(*self._remarks, *curves.notes))

    def _parameter_curves(self, names: list[str]) -> Curves:
        places, summary = list(map(self._parameter_names.index, names)), self.summary()
        curves = self._delta.parameters(summary.to_numpy(), self._shown_places, places)
        return replace(curves, notes=tuple(self._remarks))

    def _ratios(self, summaries: Array) -> Array:
        ratio = np.exp(summaries[:, 0])
        return np.column_stack([ratio, ratio * summaries[:, 1]])

    def _mixture_for(self, quantity: Quantity, seed: int) -> Mixture:
        if not quantity.reads_parameters or np.isnan(self._freedom):
            return self._mixture(seed)
        return replace(self._mixture(seed), hyperparameters=self._delta.family_draws)

    def _summary(self, prob: float, hyperparameters: list[int]) -> pd.DataFrame:
        model, estimate = self._model, self._model.coef(self._latent)
        root = model.coef.affine_map[1] @ self._covariance.shared[: model.latent.width]
        sd = np.linalg.norm(root, axis=1)
        cornered = [model.latent.unpenalised[j].name for j in self._mode.cornered]
        sd[np.isnan(estimate) | model.coef.names.isin(cornered)] = np.nan
        noise = Noise(self._noise, self._freedom) if self._is_least_squares else None
        own = hyperparameter_summary(self._mode, self._hyper_draws[0], noise, prob)
        cuts = model.thresholds(self._latent, self._hyper_draws[0])
        cuts = self._interval(cuts, np.linalg.norm(self._delta.threshold_root, axis=1), prob)
        values = np.vstack([self._interval(estimate, sd, prob), cuts, own[hyperparameters]])
        priors = {column.name: column.prior for column in model.latent.unpenalised.values()}
        shown = [
            *map(priors.get, [*model.coef.names, *model.family.threshold_names]),
            *(model.hyperparameters[i].prior for i in hyperparameters),
        ]
        for row, prior in zip(values, shown, strict=True):
            if prior and prior.kind == "given":
                row[2:] = np.clip(row[2:], *prior.bounds)
        return pd.DataFrame(values, columns=SUMMARY_COLUMNS)

    def _plug_in(self, block: RowBlock, quantity: Quantity) -> Array:
        predictors = block.given(self._hyper_draws[0])[0].predictors(self._latent)
        return quantity.at(self._hyper_draws[0], block.table).of(predictors)

    def _moments(self, columns: Columns, extra: Array | float = 0.0) -> tuple[Array, Array]:
        """Return each predictor's mean and sd, (K, rows), with some `extra` variance."""
        variances = np.einsum("kki->ki", columns.covariances(self._covariance))
        return columns.predictors(self._latent), np.sqrt(np.maximum(variances, 0) + extra)

    def _observation_moments(self, block: RowBlock) -> tuple[Array, Array]:
        (estimate,), (sd,) = self._moments(*block.given(self._hyper_draws[0]))
        return estimate, np.sqrt(
            sd**2 + self._noise**2 / self._model.response.precisions(block.table)
        )

    def _interval(self, estimate: Array, sd: Array, prob: float) -> Array:
        sd = np.full_like(sd, np.nan) if np.isnan(self._freedom) else sd
        reach = special.stdtrit(self._freedom, (1 + prob) / 2) * sd
        return np.stack([estimate, sd, estimate - reach, estimate + reach], axis=-1)

    def _row_cost(self, quantity: Quantity) -> int:
        is_drawn = quantity.kind == "observation" and not self._is_closed_form
        is_joint = quantity.classes is not None or (
            quantity.needs_noise and len(self._model.parts) > 1
        )
        return _CHAINS * _DRAWS if (is_drawn or is_joint) and not self._is_by_delta(quantity) else 0

    def _is_by_delta(self, quantity: Quantity) -> bool:
        return quantity.reads_parameters and quantity.classes is None

    def _summarise_block(self, columns: Columns, predictor: int, prob: float) -> Array:
        return self._interval(*self._moments(columns), prob)[predictor]

    def _predict(self, block: RowBlock, quantity: Quantity, prob: float, seed: int) -> Array:
        if quantity.kind == "observation" and self._is_closed_form:
            return self._interval(*self._observation_moments(block), prob)[None]
        if self._is_by_delta(quantity):
            return self._delta.predict(block, quantity, prob)
        if not self._row_cost(quantity):
            moments, link = self._moments(*block.given(self._hyper_draws[0])), quantity.link
            summaries = self._interval(*moments, prob)
            quantity = quantity.at(self._hyper_draws[0], block.table)
            summary, ends = summaries[quantity.predictor], quantity.of(summaries[..., [0, 2, 3]])[0]
            mean = ends[:, 0]
            with np.errstate(invalid="ignore", over="ignore"):
                # The delta method, but no more than a probability's sd can be.
                most = (
                    np.sqrt(mean * (1 - mean))
                    if link.log_odds
                    else np.where(np.isnan(mean), mean, np.inf)
                )
                summary[:, 1] = np.minimum(summary[:, 1] * quantity.slope(summary[:, 0]), most)
            summary[:, 0], summary[:, 2:] = mean, np.sort(ends[:, 1:])
            return summary[None]

        estimate = self._plug_in(block, quantity)
        summary = np.full((*estimate.shape, 4), np.nan)
        if self._mode.covariance is not None:
            summary = self._mixture(seed).summary(block, quantity, prob)
            if not quantity.is_linked and quantity.classes is None:
                summary[..., 1] = self._steady_sd(block, quantity, seed)
        elif quantity.kind == "observation" and self._model.family.has_corner:
            # A quantile is not its distribution's mean.
            estimate = self._mixture(seed).summary(block, quantity, prob)[..., 0]
        summary[..., 0] = self._response.as_responses(estimate, block.table)
        return summary

    def _steady_sd(self, block: RowBlock, quantity: Quantity, seed: int) -> Array:
        """Draws of exp(σ²/2) need have no sd. Take their middle's, and the noise at the mode."""
        means = self._mixture(seed).outcomes(block, replace(quantity, kind="mean"))
        variance, family = median_and_spread(means)[..., 1] ** 2, self._model.family
        if quantity.kind == "observation":
            predictors = block.given(self._hyper_draws[0])[0].predictors(self._latent)
            if self._response.trials:
                variance *= self._response.precisions(block.table) ** 2
            variance += family.moments(
                *self._response.arguments(block.table, predictors, self._hyper_draws[0])
            )[1]
        return np.sqrt(variance)

    def _median(self, block: RowBlock, quantity: Quantity, seed: int) -> Array:
        if self._is_closed_form:
            return self._plug_in(block, quantity)[0]
        return super()._median(block, quantity, seed)

    def _outcome_count(self, quantity: Quantity) -> int:
        return _CHAINS * _DRAWS if self._is_drawn(quantity) else len(student_grid(np.inf))

    def _is_drawn(self, quantity: Quantity) -> bool:
        return bool(self._row_cost(quantity) or quantity.reads_parameters or quantity.parameter)

    def _outcomes(self, block: RowBlock, quantity: Quantity, seed: int) -> Array:
        if self._is_drawn(quantity):
            return super()._outcomes(block, quantity, seed)
        if quantity.kind == "observation":
            estimate, sd = self._observation_moments(block)
        else:
            estimate, sd = (each[0] for each in self._moments(*block.given(self._hyper_draws[0])))
        spread = np.nan_to_num(np.outer(sd, student_grid(self._freedom)))
        predictors = np.broadcast_to(
            estimate[:, None] + spread, (len(self._model.parts), *spread.shape)
        )
        return quantity.at(self._hyper_draws[0], block.table).of(predictors)

    def _log_density(self, block: RowBlock) -> Array:
        if not self._is_closed_form:
            return self._mixture(self.seed).log_density(block)
        estimate, sd = self._observation_moments(block)
        return log_student(self._model.response.observed(block.table) - estimate, sd, self._freedom)
