"""The fit at the posterior's mode."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import storable
from bayesfound.base.runtime import computing
from bayesfound.inference.map import Mode
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.unconstrained import constrained, unconstrained
from bayesfound.linalg.columns import Columns
from bayesfound.model.latent_model import Spec
from bayesfound.results.fits.base import FEW_DRAWS, Fit
from bayesfound.results.fits.curves import Evaluator, Form
from bayesfound.results.fits.disclosure import require_rows_hidden
from bayesfound.results.fits.loo import Loo, held_out_by_laplace
from bayesfound.results.prediction.effects import Curves
from bayesfound.results.prediction.forecaster import SUMMARY_COLUMNS
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import Fresh, RowBlock, Rows
from bayesfound.results.prediction.weighted import student_grid
from bayesfound.results.student import log_student

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.utils import ELPDData

_CHAINS, _DRAWS = 4, 1000
_STORED_VALUES = 2**20
_DELTA_STEP = 1e-4  # In posterior sds.


@storable
class MapFit(Fit):
    """The coefficients' mode, with the scales at the mode of their marginal posterior.

    Intervals condition on the fitted scales. Under Gaussian noise they are Student-t with n − edf
    degrees of freedom, as in least squares; otherwise they are normal on the link's scale.
    `predict_draws` and `to_arviz` hold independent draws from that same approximation.
    """

    def __init__(self, mode: Mode) -> None:
        spec = mode.spec
        super().__init__(spec, seed=0)
        self._mode, self._latent, self._edf = mode, mode.latent, mode.edf
        self.heading, self.remarks = "MAP fit", []
        self._freedom, self._widening = _students_t(spec, mode)
        self._scale_draws = mode.scales[None].copy()
        self._loadings = np.zeros((spec.size, spec.dense_size + spec.last[0]))
        if mode.loadings is None:
            self._freedom = np.nan
            self.remarks.append("The fit is not smooth, so it has no intervals. Use sample().")
            return
        self._loadings = self._widening * mode.loadings
        if self._freedom < 1e-6:
            self._freedom = np.nan
            self.remarks.append("The fit passes through every row, so it has no intervals.")
            if not any(scale.is_learned for scale in spec.scales[1:]):
                self._scale_draws[0, 0] = np.nan

    def stored(self) -> dict[str, object]:
        return {"mode": self._mode}

    def require_rows_removable(self) -> None:
        require_rows_hidden(self.spec, has_covariance=self._mode.loadings is not None)

    def _with_spec(self, spec: Spec) -> "MapFit":
        return MapFit(replace(self._mode, spec=spec))

    def loo(self, group: object = None) -> "Loo | ELPDData":
        """Return leave-one-out scores from the leverages, with the amounts of smoothing held.

        With `group`, a column's name or a label for each row, whole groups are left out.
        """
        self.spec.family.require_probabilities("leave-one-out density")
        if self._mode.loadings is None:
            raise BayesfoundError(
                "A fit that is not smooth has no leverages for loo(). Use sample().loo()."
            )
        if group is not None:
            return self._left_out_groups(group)
        method = "leverages, with the amounts of smoothing held fixed"
        return Loo.of(self.response, self.rows, self._left_out[:, :3], method)

    def left_out_scores(self) -> Array:
        """Return the training rows' `loo` scores, or NaN if the fit has none."""
        has_scores = self._mode.loadings is not None and self.has_probabilities
        return self._left_out[:, 0] if has_scores else np.full(len(self.rows), np.nan)

    def chances(self, data: object = None, **options: Any) -> pd.DataFrame:
        if self.response.many_classes is None:
            return super().chances(data, **options)
        quantity, rows, _ = self._asked(data, "mean", **options)  # Their intervals are slow.

        def plug_in(block: RowBlock) -> Array:
            return quantity.of(block.columns.predictors(self._latent)).T

        return pd.DataFrame(
            rows.map(plug_in, len(self.spec.parts) + 1), rows.table.index, self.labels
        )

    def held_out(self) -> Array:
        if self._mode.loadings is None:
            with computing(self.spec.dense_size):
                predictors = self._mode.cross_validated()
        else:
            predictors = self._left_out[:, 3:].T
        return self.response.as_responses(Quantity(self.spec, "mean").of(predictors), self.rows)

    @cached_property
    def _left_out(self) -> Array:
        """Each training row's held-out and fitted scores, leverage and held-out predictors."""
        with computing(self.spec.dense_size):
            if self.spec.family.is_quadratic:
                return Rows(self.spec, self.rows).map(self._held_out, 4)
            return held_out_by_laplace(self.spec, self._mode)

    def _held_out(self, block: RowBlock) -> Array:
        response, noise = self.spec.response, self._noise
        (estimate,), (sd,) = self._moments(block.columns, block.fresh)
        precision = response.precisions(block.table)
        share = np.minimum(response.counts(block.table), 1)
        leverage = share * precision * (sd / noise) ** 2
        leverage[leverage > 1 - 1e-10] = 1
        with np.errstate(divide="ignore", invalid="ignore"):
            residual = (response.observed(block.table) - estimate) / (1 - leverage)
            variance = 1 / precision + (sd / noise) ** 2 / (1 - leverage)
            # σ is estimated again without the row, which is exact for least squares.
            lost = share * precision * residual**2 * (1 - leverage) / noise**2
            shrink = np.maximum(1 + (share - lost) / (self._freedom - share), 1e-16)
            scale = noise * np.sqrt(variance * shrink)
            held_out = log_student(residual, scale, self._freedom - share)
        without = np.where(leverage < 1, estimate - leverage * residual, np.nan)
        return np.column_stack([held_out, self._log_density(block), leverage, without])

    @property
    def _noise(self) -> float:
        return self._widening * float(self._scale_draws[0, 0])

    @property
    def _is_closed_form(self) -> bool:
        """Whether a new observation is Student-t."""
        return self.spec.family.is_quadratic and self._mode.loadings is not None

    @cached_property
    def _draws(self) -> Draws:  # type: ignore[override]
        return self._drawn(_DRAWS)

    def _drawn(self, length: int) -> Draws:
        spec, rng, count = self.spec, np.random.default_rng(self.seed), _CHAINS * length
        limits.check_array(count * spec.size, "Draws of this many effects", "Use sample(draws=).")
        stretch = np.ones((count, 1))
        if self._freedom != np.inf and self._mode.loadings is not None:
            stretch = np.sqrt(self._freedom / rng.chisquare(self._freedom, (count, 1)))
        (effects, levels), shared = spec.last, spec.dense_size
        noise = rng.standard_normal((count, shared)) @ self._loadings[:, :shared].T
        for own in self._loadings[shared:, shared:].T:
            noise[:, shared:] += np.tile(rng.standard_normal((count, levels)), effects) * own
        scales = np.where(spec.is_correlation, 1, self._widening * stretch) * self._scale_draws
        scales[:, spec.width_scales] = self._scale_draws[:, spec.width_scales]
        draws = Draws.of(
            "laplace", _CHAINS, self._latent + stretch * noise, scales, *stretch.T[[0, 0]]
        )
        return replace(draws, statistics={})

    def _few_draws(self) -> Mixture:
        draws = self._drawn(FEW_DRAWS // _CHAINS)
        return Mixture(
            self.spec, np.concatenate(draws.latent), np.concatenate(draws.scales), self.seed
        )

    def _stored_groups(self, has_rows: bool) -> dict[str, "xr.Dataset"]:
        from bayesfound.results.fits.export import plain_groups

        length = int(np.clip(_STORED_VALUES // (_CHAINS * self.spec.size + 1), 10, _DRAWS))
        return plain_groups(self.spec, self._drawn(length), has_rows)

    def _curves(self, evaluate: Callable[[Evaluator], Array], form: Form) -> Curves:
        """The sd is by the delta method, from small steps along a root of the covariance."""
        latent, step = [self._latent[None]], 1.0 if form.is_linear else _DELTA_STEP
        root = self._loadings[:, :0]
        if not np.isnan(self._freedom):
            root = self._root(form.has_groups)
            latent += [self._latent + step * root.T, self._mixture(0).latent]
        stacked = np.vstack(latent).T
        scales = np.broadcast_to(self._scale_draws.T, (len(self.spec.scales), stacked.shape[1]))
        values = evaluate(Evaluator(self.spec, stacked, scales))
        estimate, moved, draws = np.split(values, [1, 1 + root.shape[1]], axis=2)
        slopes = (moved - estimate) / step
        return Curves(estimate[..., 0], slopes, draws, self._freedom, form.is_linear)

    def _root(self, has_groups: bool) -> Array:
        """Return a root of the latent covariance. It is empty if the draws are far cheaper."""
        shared, own = np.hsplit(self._loadings, [self.spec.dense_size])
        effects, levels = self.spec.last
        if not has_groups:
            return shared
        if effects * levels > _DRAWS:
            return shared[:, :0]
        members = np.pad(np.tile(np.eye(levels), (effects, 1)), [(len(shared.T), 0), (0, 0)])
        return np.hstack([shared, *(members * column[:, None] for column in own.T)])

    def _summary(self, prob: float, scales: list[int]) -> pd.DataFrame:
        spec, estimate = self.spec, self.spec.coef(self._latent)
        sd = np.linalg.norm(spec.coef_map[1] @ self._loadings[: spec.width], axis=1)
        cornered = [spec.unpenalised[j].name for j in self._mode.cornered]
        sd[np.isnan(estimate) | spec.coef_names.isin(cornered)] = np.nan
        values = np.vstack([self._interval(estimate, sd, prob), self._scale_summary(prob)[scales]])
        priors = {column.name: column.prior for column in spec.unpenalised.values()}
        shown = [*map(priors.get, spec.coef_names), *(spec.scales[i].prior for i in scales)]
        for row, prior in zip(values, shown, strict=True):
            if prior and prior.kind == "given":
                row[2:] = np.clip(row[2:], *prior.bounds)
        return pd.DataFrame(values, columns=SUMMARY_COLUMNS)

    def _scale_summary(self, prob: float) -> Array:
        """Gaussian σ has its chi-squared interval. The rest are normal in their log or atanh."""
        spec, tail = self.spec, (1 - prob) / 2
        value, is_correlation = spec.shown_scales(self._scale_draws[0]), spec.is_correlation
        varies = [scale.is_learned or scale.kind == "width" for scale in spec.scales]
        free_sd = np.where(varies, self._mode.free_sd, 0)
        ends = unconstrained(value, is_correlation) + np.outer(
            special.ndtri([tail, 1 - tail]), free_sd
        )
        ends = np.array(np.where(free_sd == 0, value, constrained(ends, is_correlation)))
        if self._is_closed_form and spec.scales[0].is_learned:
            free_sd[0] = np.sqrt(0.5 / self._freedom)
            with np.errstate(divide="ignore", invalid="ignore"):
                squares = special.chdtri(self._freedom, [tail, 1 - tail])
                ends[:, 0] = self._noise * np.sqrt(self._freedom / squares)
        return np.column_stack(
            [value, free_sd * np.where(is_correlation, 1 - value**2, value), *ends]
        )

    def _moments(self, columns: Columns, fresh: Sequence[Fresh] = ()) -> tuple[Array, Array]:
        """Return the mean and sd of each predictor, both of shape (K, rows)."""
        variance = np.square(columns.times(self._loadings)).sum(axis=2)
        for term, rows, values, _ in fresh:
            root = term.root(self._scale_draws[0])
            variance[term.predictor, rows] += np.square(values @ root).sum(axis=1)
        return columns.predictors(self._latent), np.sqrt(variance)

    def _observation_moments(self, block: RowBlock) -> tuple[Array, Array]:
        (estimate,), (sd,) = self._moments(block.columns, block.fresh)
        return estimate, np.sqrt(
            sd**2 + self._noise**2 / self.spec.response.precisions(block.table)
        )

    def _interval(self, estimate: Array, sd: Array, prob: float) -> Array:
        sd = np.full_like(sd, np.nan) if np.isnan(self._freedom) else sd
        reach = special.stdtrit(self._freedom, (1 + prob) / 2) * sd
        return np.stack([estimate, sd, estimate - reach, estimate + reach], axis=-1)

    def _row_cost(self, quantity: Quantity) -> int:
        is_drawn = quantity.kind == "observation" and not self._is_closed_form
        return _CHAINS * _DRAWS if is_drawn or quantity.classes is not None else 0

    def _contrast(self, columns: Columns, predictor: int, prob: float) -> Array:
        return self._interval(*self._moments(columns), prob)[predictor]

    def _predict(self, block: RowBlock, quantity: Quantity, prob: float, seed: int) -> Array:
        if quantity.kind == "observation" and self._is_closed_form:
            return self._interval(*self._observation_moments(block), prob)[None]
        if not self._row_cost(quantity):
            moments, link = self._moments(block.columns, block.fresh), quantity.link
            summary = self._interval(*moments, prob)[quantity.predictor]
            mean = link.inverse(summary[:, 0])
            with np.errstate(invalid="ignore", over="ignore"):
                # The delta method, but no more than a probability's sd can be.
                most = (
                    np.sqrt(mean * (1 - mean))
                    if link.log_odds
                    else np.where(np.isnan(mean), mean, np.inf)
                )
                summary[:, 1] = np.minimum(summary[:, 1] * link.slope(summary[:, 0]), most)
            summary[:, 0], summary[:, 2:] = mean, np.sort(link.inverse(summary[:, 2:]))
            return summary[None]

        estimate = quantity.of(block.columns.predictors(self._latent))
        summary = np.full((*estimate.shape, 4), np.nan)
        if self._mode.loadings is not None:
            summary = self._mixture(seed).summary(block, quantity, prob)
        elif quantity.kind == "observation" and self.spec.family.has_corner:
            # A quantile is not its distribution's mean.
            estimate = self._mixture(seed).summary(block, quantity, prob)[..., 0]
        summary[..., 0] = self.response.as_responses(estimate, block.table)
        return summary

    def _median(self, block: RowBlock, quantity: Quantity, seed: int) -> Array:
        if self._is_closed_form:
            return block.columns.predictors(self._latent)[0]
        return super()._median(block, quantity, seed)

    def _atom_count(self, quantity: Quantity) -> int:
        return self._row_cost(quantity) or len(student_grid(np.inf))

    def _atoms(self, block: RowBlock, quantity: Quantity, seed: int) -> Array:
        if self._row_cost(quantity):
            return super()._atoms(block, quantity, seed)
        if quantity.kind == "observation":
            estimate, sd = self._observation_moments(block)
        else:
            estimate, sd = (each[0] for each in self._moments(block.columns, block.fresh))
        spread = np.nan_to_num(np.outer(sd, student_grid(self._freedom)))
        return quantity.link.inverse(estimate[:, None] + spread)[None]

    def _log_density(self, block: RowBlock) -> Array:
        if not self._is_closed_form:
            return self._mixture(self.seed).log_density(block)
        estimate, sd = self._observation_moments(block)
        return log_student(self.spec.response.observed(block.table) - estimate, sd, self._freedom)


def _students_t(spec: Spec, mode: Mode) -> tuple[float, float]:
    """Return the intervals' degrees of freedom, and their scale over σ's mode.

    Those are n − edf and 1, as in least squares. A term with a given λ costs none: its prior scales
    with σ, and so tells of σ too. If σ's own prior makes its density σ⁻ᵃ·exp(−b/σ²) with a larger
    a, they are the exact a − 1 and √(a/(a − 1)).
    """
    prior = spec.scales[0].prior if spec.family.is_quadratic else None
    if prior is None or prior.kind == "fixed":
        return np.inf, 1.0
    tied = sum(
        mode.edf[block.latent].sum()
        for block in spec.shrunk
        if all(spec.scales[i].lam for i in block.scales)
    )
    spare = spec.count - mode.edf.sum() + tied
    power = (
        0.5 / mode.free_sd[0] ** 2 if prior.kind == "given" else spare + (prior.kind == "jeffreys")
    )
    freedom = float(np.fmax(spare, power - 1))
    return freedom, float(np.sqrt(power / freedom)) if power > freedom > 1e-6 else 1.0
