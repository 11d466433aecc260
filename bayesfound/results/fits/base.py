"""What every fit has."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, require_choice, require_integer, require_share
from bayesfound.data.streamed import SAMPLED_ROWS, is_far
from bayesfound.data.table import Table
from bayesfound.inference.samplers.draws import Draws
from bayesfound.linalg.columns import Columns
from bayesfound.model.design import INTERCEPT
from bayesfound.model.latent_model import LatentModel
from bayesfound.results.checks.residuals import Residuals, observations
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.effects import Estimand
from bayesfound.results.estimands.question import Prediction
from bayesfound.results.fits.disclosure import require_rows_hidden
from bayesfound.results.fits.estimands import find_term, prediction_of, term_estimand
from bayesfound.results.fits.evaluator import Evaluator, Form
from bayesfound.results.fits.group_effects import group_effects
from bayesfound.results.fits.group_loo import left_out_groups
from bayesfound.results.fits.loo import by_group, group_codes
from bayesfound.results.fits.printing import describe_fit
from bayesfound.results.fits.psis import efficiency_of, psis_result
from bayesfound.results.fits.residuals import residuals_of, working_residuals
from bayesfound.results.prediction.extrapolation import warn_of_extrapolation
from bayesfound.results.prediction.forecaster import (
    Forecaster,
    for_each_value,
    indicator_summary,
    several_values,
    summary_frame,
)
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.requests import request_of
from bayesfound.results.prediction.rows import RowBlock, Rows
from bayesfound.results.prediction.weighted import Request

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.utils import ELPDData

FEW_DRAWS = 64  # For residuals and replicates.


class Fit(Forecaster):
    """The base of `MapFit` and `Posterior`."""

    _draws: Draws
    _edf: Array  # Of each latent coordinate.
    _heading: str
    _sampled_from: "Fit | None" = None  # The fit with all the rows, if this has a sample of them.
    _latent: Array  # The estimate.
    _remarks: list[str]
    _hyper_draws: Array  # (any, hyperparameters)

    def __init__(self, model: LatentModel, seed: int) -> None:
        self._model, self._response, self._rows = model, model.response, model.rows
        self.seed = seed

    @property
    def coef(self) -> pd.Series:
        """The linear and shrunken coefficients, in the data's units. An aliased one is NaN."""
        return pd.Series(self._model.coef(self._latent), self._model.coef.names, name="coef")

    @property
    def edf(self) -> pd.Series:
        """Effective degrees of freedom by term: its share of the hat matrix's trace."""
        by_label = pd.Series(self._edf).groupby(self._model.latent.labels).sum()
        return by_label.reindex(self._model.latent.edf_labels, fill_value=0.0).rename("edf")

    @property
    def lam(self) -> pd.Series:
        """λ of each penalised term, as given or as learned (a posterior's median).

        Passing it back as ``lam=`` gives the same amount of smoothing. No ``lam=`` gives the
        penalty of a long-tailed column, so there it is NaN.
        """
        lam, hyperparameters = dict(self._model.lams), self._hyper_draws.T
        dispersion = self._model.dispersion(hyperparameters)
        for hyper, values in zip(self._model.hyperparameters, hyperparameters, strict=True):
            if hyper.kind == "tau" and lam.get(hyper.label, 0) is None:
                with np.errstate(divide="ignore", invalid="ignore"):
                    lam[hyper.label] = np.median(
                        dispersion * (hyper.gain / values) ** (1 / hyper.power)
                    )
        return pd.Series(lam, dtype=float, name="lam")

    def summary(self, prob: float = 0.95, exp: bool = False) -> pd.DataFrame:
        """Return each coefficient's and hyperparameter's estimate, sd and `prob` interval.

        `exp` turns the coefficients into odds, rate or hazard ratios, and leaves the other rows.
        """
        table = self._summary(require_share("prob", prob), self._shown_places)
        if exp:
            coefs = table.iloc[: len(self._model.coef.names), :4].to_numpy()
            with np.errstate(over="ignore", invalid="ignore"):
                table.iloc[: len(coefs), :4] = np.hstack(
                    [self._ratios(coefs), np.exp(coefs[:, 2:])]
                )
        return table.set_axis(self._parameter_names)

    @abstractmethod
    def _ratios(self, summaries: Array) -> Array:
        """Return the estimate and sd of each coefficient's exp, given their summaries."""

    @property
    def _parameter_names(self) -> list[str]:
        hyperparameters = self._model.hyperparameters
        return [
            *self._model.coef.names,
            *self._model.family.threshold_names,
            *(hyperparameters[i].shown for i in self._shown_places),
        ]

    def predict(  # type: ignore[override]
        self,
        data: object = None,
        *,
        kind: str = "mean",
        prob: float = 0.95,
        groups: str = "fitted",
        exclude: str | Iterable[str] = (),
        seed: int | None = None,
        parameter: str | None = None,
        q: Any = None,
        time: Any = None,
    ) -> pd.DataFrame:
        """Return an estimate, sd and central interval for each row, with the rows' index.

        Parameters
        ----------
        data
            A table or a file's path; by default the training rows. A row with a missing value
            gets NaN.
        kind
            ``"mean"``, ``"link"``, or ``"observation"`` for a new response with its noise.
            ``"response"`` is the mean with a log or square root of the response undone.
            ``"quantile"`` is its `q` quantile, and ``"survival"`` its chance of exceeding `time`.
        groups
            ``"fitted"`` uses each group's own effects, and draws them for a group never seen.
            ``"zero"`` is a typical group, and ``"new"`` treats every group as never seen.
        exclude
            Terms to leave out. Their columns are then not needed.
        seed
            For new groups and simulated observations; by default the fit's own.
        parameter
            Predicts a parameter that has its own formula, such as ``"sigma"``.

        The columns have a second level for several classes, or for a list of `q` or of `time`.
        """
        options = {
            "groups": groups,
            "exclude": exclude,
            "seed": seed,
            "parameter": parameter,
            "q": q,
            "time": time,
        }
        if (several := several_values(options)) is not None:
            return for_each_value(
                several, partial(self.predict, data, kind=kind, prob=prob, **options)
            )
        prob, (quantity, rows, seed) = (
            require_share("prob", prob),
            self._asked(data, kind, **options),
        )
        classes = quantity.classes
        count = 1 if classes is None else len(classes)

        def summarised(block: RowBlock) -> Array:
            if classes is not None and kind == "observation":
                chances = self._predict(block, replace(quantity, kind="mean"), prob, seed)[..., 0]
                summary = indicator_summary(chances, prob)
            else:
                summary = self._predict(block, quantity, prob, seed)
            return summary.swapaxes(0, 1).reshape(-1, 4 * count)

        values = rows.map(summarised, 4 * count, self._row_cost(quantity))
        self._steady(values, rows, quantity, prob, seed)
        return summary_frame(values.reshape(-1, count, 4).swapaxes(0, 1), rows.table.index, classes)

    def predict_draws(
        self,
        data: object = None,
        *,
        kind: str = "mean",
        groups: str = "fitted",
        exclude: str | Iterable[str] = (),
        seed: int | None = None,
        parameter: str | None = None,
        q: Any = None,
        time: Any = None,
    ) -> "xr.DataArray":
        """Return the draws behind `predict`, with dimensions (chain, draw, row).

        Rows have independent noise, which repeats from call to call unless `seed` changes.
        For the categorical family, observations are labels, and the rest gain a `class` dimension.
        """
        from bayesfound.results.fits.export import predicted_draws

        if (several := several_values({"q": q, "time": time})) is not None:
            raise BayesfoundError(f"predict_draws takes one {several.name}. Call it for each.")
        quantity, rows, seed = self._asked(data, kind, groups, exclude, seed, parameter, q, time)
        return predicted_draws(self._mixture_for(quantity, seed), self._draws, rows, quantity)

    def log_density(self, data: object = None) -> pd.Series:
        """Return the log predictive density of each row's response; NaN if a value is missing."""
        self._model.family.require_probabilities("predictive density")
        rows = Rows.read(self._model, data, noise=True, response=True)
        cost = self._row_cost(Quantity(self._model, "observation"))
        values = rows.map(lambda block: self._log_density(block)[:, None], 1, cost)
        return pd.Series(values[:, 0], rows.table.index, name="log_density")

    def group_effects(self, prob: float = 0.95) -> pd.DataFrame:
        """Return each group's deviations on the link scale, by (effect, group) as in ``1|g``."""
        return group_effects(self._model, self._summarise_block, prob)

    def to_arviz(self) -> "xr.DataTree":
        """Return the draws, sample statistics, data, log likelihood and predictive draws.

        On large data the last two are computed only for the rows that are read.
        """
        from bayesfound.results.fits.export import to_tree

        return to_tree(self._draws, self._mixture(self.seed), self._log_prior)

    @property
    def _at_hand(self) -> Self:
        return self._on_sample if is_far(self._rows) else self

    @cached_property
    def _on_sample(self) -> Self:
        edf, rows = self._edf, self._rows.sample(SAMPLED_ROWS)
        note = (
            f"Checks, scores and pictures use a random {len(rows):,} of the {len(self._rows):,} "
            "rows that were fitted."
        )
        fit = self._with_model(replace(self._model, rows=rows, notes=(*self._model.notes, note)))
        vars(fit._model)["information"], fit._edf = self._model.information, edf
        fit._sampled_from = self
        return fit

    def _with_model(self, model: LatentModel) -> Self:
        return type(self)(**self._stored() | {"model": model})  # type: ignore[arg-type]

    @abstractmethod
    def _stored(self) -> dict[str, object]:
        """Return the arguments that make this fit again."""

    @property
    def _variables(self) -> tuple[str, ...]:
        return self._model.terms.variables()

    def _needed(self, kind: str, groups: str) -> tuple[str, ...]:
        unused = Quantity(self._model, kind).unused if kind in ("mean", "link") else ()
        return self._model.terms.variables(unused, levels=groups == "fitted")

    @property
    def _group_columns(self) -> frozenset[str]:
        return self._model.terms.group_columns

    def _prediction(
        self,
        kind: str,
        groups: str = "population",
        parameter: str | None = None,
        q: float | None = None,
        time: float | None = None,
        **others: Any,
    ) -> Prediction:
        for name in others:
            raise BayesfoundError(f"An average over rows takes no {name}. Remove it.")
        return prediction_of(Quantity(self._model, kind, parameter, q, time), self._curves, groups)

    def _examine(self, data: object = None) -> Residuals:
        mixture = self._centre() if data is None else self._few_draws()
        return residuals_of(mixture, data, self._edf, self._forecasts)

    def _working_residuals(self, rows: Table) -> tuple[Array, Array]:
        return working_residuals(self._centre(), rows)

    def _replicates(self, positions: Array, count: int) -> Array | None:
        if not self._has_probabilities or self._response.is_censored:
            return None
        mixture = self._few_draws().thinned(count)

        def simulate(block: RowBlock) -> Array:
            return mixture.observations(block, block.positions)

        return Rows(self._model, self._rows).map(simulate, len(mixture), 0, positions).T

    def _require_rows_removable(self) -> None:
        require_rows_hidden(self._model, has_covariance=False)

    def _request(self, data: object, kind: str, **options: Any) -> Request:
        quantity, rows, seed = self._asked(data, kind, **options)
        return request_of(
            rows,
            quantity,
            self._outcome_count(quantity),
            lambda block: self._outcomes(block, quantity, seed),
            lambda block, observed: self._mixture(seed).log_density(block, observed),
            lambda block: self._lacks_moments(block, quantity),
        )

    def __repr__(self) -> str:
        return describe_fit(
            self._model, self._heading, self.summary(), self.edf, self.lam, self._remarks
        )

    @property
    def _shown_places(self) -> list[int]:
        hidden = len(self._model.family.free) * self._model.family.has_baseline
        return [
            i for i, hyper in enumerate(self._model.hyperparameters) if hyper.prior and i >= hidden
        ]

    def _lacks_moments(self, block: RowBlock, quantity: Quantity) -> Array:
        """Mark the rows whose prediction need have no mean."""
        return np.zeros(len(block.table), bool)

    def _steady(
        self, summaries: Array, rows: Rows, quantity: Quantity, prob: float, seed: int
    ) -> None:
        """Replace, in place, the summaries whose mean a few extreme draws carry."""

    def _estimand(self, name: str, kind: str | None, data: object, options: dict) -> Estimand:
        if term := find_term(self._model, name, kind, options):
            return term_estimand(self._model, self._curves, term, data)
        return super()._estimand(name, kind, data, options)

    def _stored_groups(self, has_rows: bool) -> dict[str, "xr.Dataset"]:
        from bayesfound.results.fits.export import plain_groups

        return plain_groups(self._model, self._draws, has_rows)

    def _left_out_groups(self, group: object) -> "ELPDData":
        (codes, groups), mixture = group_codes(self._rows, group), self._mixture(self.seed)
        scores, fitted, pareto_k = left_out_groups(
            mixture, codes, efficiency_of(self._model, self._draws)
        ).T
        return psis_result(by_group(scores, groups), fitted.sum(), pareto_k, len(mixture))

    def _forecasts(self) -> tuple[Array, Array]:
        positions, chances = self._some_held_out()
        table = self._rows.take(positions)
        picks = observations(self._response.counts(table))
        return self._response.targets(table)[:, picks], chances[:, picks]

    def _some_held_out(self) -> tuple[Array, Array]:
        """Return some training rows' positions, and their `held_out` means."""
        return np.arange(len(self._rows)), self.held_out()

    @property
    def _log_prior(self) -> Array | None:
        return None

    def _centre(self) -> Mixture:
        """Return the estimate as one draw."""
        hyperparameters = np.median(self._hyper_draws, axis=0, keepdims=True)
        return Mixture(self._model, self._latent[None], hyperparameters, self.seed)

    def _few_draws(self) -> Mixture:
        return self._mixture(self.seed).thinned(FEW_DRAWS)

    def _asked(
        self,
        data: object,
        kind: str,
        groups: str = "fitted",
        exclude: str | Iterable[str] = (),
        seed: int | None = None,
        parameter: str | None = None,
        q: float | None = None,
        time: float | None = None,
    ) -> tuple[Quantity, Rows, int]:
        require_choice("groups", groups, ("fitted", "zero", "new"))
        quantity = Quantity(self._model, kind, parameter, q, time)
        omitted = self._model.terms.find(exclude, "exclude").union(quantity.unused)
        if kind == "link" and self._model.family.has_baseline:
            omitted |= {INTERCEPT}
        rows = Rows.read(self._model, data, omitted, groups, noise=quantity.needs_noise)
        if data is not None:
            warn_of_extrapolation(self._model, rows.table, omitted)
        return quantity, rows, self._seed(seed)

    def _medians(self, data: object, options: dict[str, Any]) -> Array | None:
        if not self._model.family.has_quick_cdf:
            return None
        quantity, rows, seed = self._asked(data, "observation", **options)
        size = self._outcome_count(quantity)
        return rows.map(lambda block: self._median(block, quantity, seed)[:, None], 1, size)[:, 0]

    def _median(self, block: RowBlock, quantity: Quantity, seed: int) -> Array:
        return self._mixture(seed).summary(block, quantity, 0.0)[0, :, 2]

    def _outcome_count(self, quantity: Quantity) -> int:
        return self._draws.hyperparameters.shape[0] * self._draws.hyperparameters.shape[1]

    def _outcomes(self, block: RowBlock, quantity: Quantity, seed: int) -> Array:
        return self._mixture_for(quantity, seed).outcomes(block, quantity)

    def _seed(self, seed: object) -> int:
        return self.seed if seed is None else require_integer("seed", seed, 0)

    def _mixture(self, seed: int) -> Mixture:
        count = self._draws.hyperparameters.shape[0] * self._draws.hyperparameters.shape[1]
        latent, hyperparameters = (
            x.reshape(count, x.shape[2]) for x in (self._draws.latent, self._draws.hyperparameters)
        )
        return Mixture(self._model, latent, hyperparameters, seed)

    def _mixture_for(self, quantity: Quantity, seed: int) -> Mixture:
        return self._mixture(seed)

    @abstractmethod
    def _curves(self, evaluate: Callable[[Evaluator], Array], form: Form) -> Curves: ...

    @abstractmethod
    def _row_cost(self, quantity: Quantity) -> int:
        """Return how many numbers it takes to predict one row."""

    @abstractmethod
    def _summarise_block(self, columns: Columns, predictor: int, prob: float) -> Array: ...

    @abstractmethod
    def _summary(self, prob: float, hyperparameters: list[int]) -> pd.DataFrame: ...

    @abstractmethod
    def _predict(self, block: RowBlock, quantity: Quantity, prob: float, seed: int) -> Array:
        """Return a summary of shape (classes or 1, rows, 4)."""

    @abstractmethod
    def _log_density(self, block: RowBlock) -> Array: ...
