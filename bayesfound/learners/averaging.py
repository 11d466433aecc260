"""`average`: a fit that predicts by a mixture of others."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.errors import (
    BayesfoundError,
    counted,
    require_choice,
    require_integer,
    require_share,
)
from bayesfound.base.records import record
from bayesfound.data.sources import open_source
from bayesfound.data.table import Table, Withheld
from bayesfound.formula.expressions import columns_in
from bayesfound.inference.summaries import MIDDLE_SHARES
from bayesfound.learners.comparison import Fits, loo_scores, require_alike, require_one_measure
from bayesfound.learners.effects import mixed_curves
from bayesfound.learners.weighting import choose_weights, in_terms_of, label_order, leader
from bayesfound.results.checks.findings import Finding
from bayesfound.results.checks.residuals import Residuals, observations
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.grid import Grid
from bayesfound.results.estimands.population import Population
from bayesfound.results.estimands.question import Prediction, Reads
from bayesfound.results.fits.base import Fit
from bayesfound.results.fits.loo import Loo
from bayesfound.results.prediction.forecaster import (
    Forecaster,
    for_each_value,
    indicator_summary,
    several_values,
    summary_frame,
)
from bayesfound.results.prediction.losses import Loss
from bayesfound.results.prediction.quantity import KINDS
from bayesfound.results.prediction.weighted import Discrete, Request

if TYPE_CHECKING:
    import xarray as xr


def average(
    fits: Fits, weights: str | Mapping[Any, float] = "stacking", loss: Loss | None = None
) -> "Average":
    """Return the fit whose predictive distribution is Σ weightₖ·pₖ.

    Parameters
    ----------
    fits
        By name, all of the same rows and response.
    weights
        ``"stacking"`` maximises the mixture's leave-one-out log density. ``"evidence"`` gives
        posterior model probabilities, from equal prior ones. Or ``"equal"``, or a dict by name.
    loss
        Stacks held-out predictions under this loss instead, which any fit has.
    """
    require_alike(fits)
    orders = [label_order(leader(fits), fit) for fit in fits.values()]
    return Average(fits, *choose_weights(fits, weights, loss), orders)


@record("fit/average", "fits weights method orders", derived="labels=_labels")
class Average(Forecaster):
    """A mixture of `fits`, with `weights` by name. Where one is a classifier, so is the average."""

    def __init__(self, fits: Fits, weights: Array, method: str, orders: list[Array]) -> None:
        self.fits, self._method, self._lead = dict(fits), method, leader(fits)
        self._response, self._rows = self._lead._response, self._lead._rows
        self._weights = dict(zip(fits, weights.tolist(), strict=True))
        self._used = {name: fit for name, fit in fits.items() if self._weights[name] > 0}
        self._shares = weights[weights > 0]
        self._orders = dict(zip(fits.values(), orders, strict=True))
        self._restaters = {
            fit: in_terms_of(self._lead, fit, at) for fit, at in self._orders.items()
        }

    def _stored(self) -> dict[str, object]:
        orders = [self._orders[fit] for fit in self.fits.values()]
        weights = np.array(list(self._weights.values()))
        return {"fits": self.fits, "weights": weights, "method": self._method, "orders": orders}

    @property
    def weights(self) -> pd.Series:
        return pd.Series(self._weights, name="weight")

    def summary(self, exp: bool = False) -> pd.DataFrame:
        """Return each fit's weight. Their parameters differ in meaning, so see each one's own."""
        if exp:
            raise BayesfoundError(
                "An average has no coefficients. For a ratio use "
                "means(...).contrast(scale='ratio'), or hypothesis('exp(x)')."
            )
        return self.weights.to_frame()

    def predict(
        self, data: object = None, *, kind: str = "mean", prob: float = 0.95, **options: Any
    ) -> pd.DataFrame:
        """Return the mixture's mean, sd and central interval for each row, as a fit's `predict`.

        A fit that has no intervals counts as certain of its mean.
        """
        prob, classes = require_share("prob", prob), self._response.many_classes
        self._check_kind(kind)
        if (several := several_values(options)) is not None:
            return for_each_value(
                several, partial(self.predict, data, kind=kind, prob=prob, **options)
            )
        is_indicator = kind == "observation" and bool(self._response.classes)
        kind = "mean" if is_indicator else kind
        tables = [fit.predict(data, kind=kind, prob=prob, **options) for fit in self._used.values()]
        means, sds = (
            [np.atleast_2d(t[key].to_numpy().T) for t in tables] for key in ("estimate", "sd")
        )
        index, pairs = tables[0].index, zip(self._used.values(), means, strict=True)
        restated = np.array([self._restated(fit, kind, own) for fit, own in pairs])
        mean = np.tensordot(self._shares, restated, 1)
        if is_indicator:
            return summary_frame(indicator_summary(mean.clip(0, 1), prob), index, classes)
        # Their own sds are exact, and serve unless a fit has none or is of another quantity.
        is_plain = all(
            map(np.array_equal, map(np.nan_to_num, means), np.nan_to_num(restated), strict=True)
        )
        is_plain = is_plain and np.array_equal(np.isnan(means), np.isnan(sds))
        if is_plain and len(tables) == 1:
            return tables[0]
        request = self._request(data, kind, **options)

        def spread(part: slice) -> Array:
            discrete = request.discrete(part)
            sd = np.sqrt((discrete.values - mean[:, part, None]) ** 2 @ discrete.weights)
            if is_plain:
                variances = np.square(np.array([own[:, part] for own in sds]))
                variances += (restated[..., part] - mean[None, :, part]) ** 2
                sd = np.sqrt(np.tensordot(self._shares, variances, 1))
            levels = discrete.quantiles([(1 - prob) / 2, (1 + prob) / 2, *MIDDLE_SHARES])
            summary = np.dstack([mean[:, part], sd, levels[..., :2]])
            low, median, high = levels[0].T[2:]
            for marks in (each(part) for each in request.lacks_moments):
                summary[0, marks, :2] = np.column_stack([median, (high - low) / 2])[marks]
            return summary.swapaxes(0, 1).reshape(sd.shape[1], -1)

        values = request.map(spread, 4 * len(mean)).reshape(-1, len(mean), 4).swapaxes(0, 1)
        return summary_frame(values, index, classes)

    def predict_draws(
        self, data: object = None, *, kind: str = "mean", seed: int | None = None, **options: Any
    ) -> "xr.DataArray":
        """Return draws of the mixture. Each takes all its rows from one fit."""
        self._check_kind(kind)
        members = [fit for fit in self._used.values() if isinstance(fit, Fit | Average)]
        forms = {(fit._has_probabilities, fit._response.form) for fit in [self._lead, *members]}
        if len(members) < len(self._used) or len(forms) > 1:
            raise BayesfoundError(
                "Only an average of models' fits that predict the same quantity has draws. "
                "Use predict()."
            )
        rng = np.random.default_rng(0 if seed is None else require_integer("seed", seed, 0))
        first = members[0].predict_draws(data, kind=kind, seed=seed, **options)
        count = first.sizes["chain"] * first.sizes["draw"]
        owners = self._owners(count)[rng.permutation(count)]
        values = first.to_numpy().reshape(count, *first.shape[2:])
        for k, fit in enumerate(members[1:], 1):
            own = np.concatenate(
                fit.predict_draws(data, kind=kind, seed=seed, **options).to_numpy()
            )
            values = values.astype(np.result_type(values, own))
            values[owners == k] = own[np.resize(rng.permutation(len(own)), np.sum(owners == k))]
        return first.copy(data=values.reshape(first.shape))

    def log_density(self, data: object = None) -> pd.Series:
        """Return the log of the mixture's density at each row's response."""
        require_one_measure(self.fits)
        parts = [fit.log_density(data) for fit in self._used.values()]
        return pd.Series(self._mixed(np.column_stack(parts)), parts[0].index, name="log_density")

    def loo(self, group: object = None) -> Loo:
        """Return the mixture's leave-one-out score. Stacking chose its weights on the same rows."""
        results, scores = loo_scores(self._used, group)
        held_out, method = self._mixed(scores), "the fits' own, with the weights held fixed"
        if group is None:
            fitted = float(self.log_density() @ self._response.counts(self._rows))
        else:
            fitted = held_out.sum() + self._shares @ [result.p for result in results]
        return Loo.pointwise(results[0].elpd_i.copy(data=held_out), fitted, method)

    @property
    def _variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for fit in self._used.values() for name in fit._variables))

    def _needed(self, kind: str, groups: str) -> tuple[str, ...]:
        return tuple(name for fit in self._used.values() for name in fit._needed(kind, groups))

    @property
    def _group_columns(self) -> frozenset[str]:
        fits = self._used.values()
        measured = {
            name for fit in fits for name in fit._variables if name not in fit._group_columns
        }
        return frozenset(self._variables).difference(measured)

    @cached_property
    def _all_rows(self) -> Table:
        """The training rows, with the columns of every fit."""
        tables = [fit._all_rows for fit in [self._lead, *self._used.values()]][::-1]
        types = {name: own for table in tables for name, own in table.types.items()}
        if isinstance(self._rows, Withheld):
            return Withheld(types, len(self._rows))
        columns = {name: own for table in tables for name, own in table.columns.items()}
        return Table(columns, types, self._rows.index)

    def _prediction(self, kind: str, **options: Any) -> Prediction:
        self._check_kind(kind)
        fits = list(self._used.values())
        parts = [fit._prediction(kind, **options) for fit in fits]
        # A restated mean is not linear in the fit's own, so that needs its level too.
        is_restated = kind in ("mean", "response") and bool(self._response.classes)

        def reads(named: Collection[str]) -> Reads:
            found = zip(*(own.reads(named) for own in parts), strict=True)
            return Reads(*([name for names in each for name in names] for each in found))

        def evaluate(grid: Grid, population: Population) -> Curves:
            restaters = [partial(self._restated, fit, kind) for fit in fits]
            if grid.slope and is_restated:
                if not all(fit._response.classes and fit._has_probabilities for fit in fits):
                    raise BayesfoundError(
                        "Only an average of fits that all give probabilities has their slopes. "
                        "Leave the others out."
                    )
                restaters = [lambda x, own=own: own(x) - own(0 * x) for own in restaters]  # type: ignore[misc]
            grid = replace(grid, is_difference=grid.is_difference and not is_restated)
            return mixed_curves(
                [own.evaluate(grid, population) for own in parts], self._shares, restaters
            )

        def union(attribute: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for own in parts for name in getattr(own, attribute)))

        lead = parts[fits.index(self._lead)] if self._lead in fits else parts[0]
        return Prediction(
            lead.title,
            union("known"),
            reads,
            evaluate,
            union("factors"),
            self._response.many_classes,
            union("noise"),
            lead.ratio_remedy,
        )

    @property
    def _parameter_names(self) -> list[str]:
        """Those that all the fits have."""
        first, *others = (fit._parameter_names for fit in self._used.values())
        if (
            len(
                {
                    (fit._response.family.scale_name, fit._response.form)
                    for fit in self._used.values()
                }
            )
            > 1
        ):
            raise BayesfoundError(
                "These fits' parameters are on different scales. Use means() or slopes(), or ask "
                "each of fits."
            )
        return [name for name in first if all(name in own for own in others)]

    def _parameter_curves(self, names: list[str]) -> Curves:
        parts = [fit._parameter_curves(names) for fit in self._used.values()]
        return mixed_curves(parts, self._shares, [np.asarray] * len(parts))

    def _examine(self, data: object = None) -> Residuals:
        """A mixture's probabilities, and so its residuals' ranks, are the weighted sums."""
        names = [*self._variables, *columns_in(self._response.expression)]
        table = self._all_rows if data is None else self._read(data, names).complete()
        parts = [fit._examine(None if data is None else table) for fit in self._used.values()]
        if self._response.freq_weights:
            table = table.take(observations(self._response.counts(table)))
        pairs = zip(self._used.values(), parts, strict=True)
        fitted = np.tensordot(self._shares, [self._restaters[f](r.fitted) for f, r in pairs], 1)
        targets, forecasts = self._response.targets(table), None
        ranks = np.tensordot(self._shares, [own.ranks for own in parts], 1)
        if self._response.classes:
            forecasts = targets, fitted
            if data is None and not self._response.freq_weights:
                forecasts = targets, self.held_out()
        errors = np.nan_to_num(targets - fitted)
        return Residuals(
            self._response,
            table,
            tuple(dict.fromkeys(name for own in parts for name in own.inputs)),
            fitted,
            errors / (errors.std() or 1),
            ranks,
            edf=float(self._shares @ [own.edf for own in parts]),
            inflation=max(own.inflation for own in parts),
            forecasts=forecasts,
        )

    def _sampling_checks(self) -> list[Finding]:
        return [
            replace(
                own,
                check=f"{own.check} of {name}",
                problem=own.problem and f"In {name}: {own.problem}",
            )
            for name, fit in self._used.items()
            for own in fit._sampling_checks()
        ]

    def _replicates(self, positions: Array, count: int) -> Array | None:
        parts = [fit._replicates(positions, count) for fit in self._used.values()]
        forms = {fit._response.form for fit in [self, *self._used.values()]}
        if len(forms) > 1 or any(own is None for own in parts):
            return None
        owners = self._owners(count)
        return np.array(
            [np.asarray(parts[k])[i % len(np.asarray(parts[k]))] for i, k in enumerate(owners)]
        )

    def _require_rows_removable(self) -> None:
        for fit in self.fits.values():
            fit._require_rows_removable()

    def _chances(self, data: object = None, **options: Any) -> pd.DataFrame:
        parts = [(fit._chances(data, **options), self._orders[fit]) for fit in self._used.values()]
        mixed = np.tensordot(self._shares, [own.to_numpy()[:, order] for own, order in parts], 1)
        return pd.DataFrame(mixed, parts[0][0].index, self._labels)

    @cached_property
    def _labels(self) -> pd.Index | None:
        return (
            None if any(fit._labels is None for fit in self._used.values()) else self._lead._labels
        )

    def held_out(self) -> Array:
        parts = [self._restaters[fit](fit.held_out()) for fit in self._used.values()]
        return np.tensordot(self._shares, parts, 1)

    def _request(self, data: object, kind: str, **options: Any) -> Request:
        requests = [fit._request(data, kind, **options) for fit in self._used.values()]
        exact = [request.masses for request in requests if request.masses]

        def discrete(part: slice) -> Discrete:
            pairs = zip(
                self._used.values(), (each.discrete(part) for each in requests), strict=True
            )
            parts = [Discrete(self._restated(fit, kind, a.values), a.weights) for fit, a in pairs]
            return Discrete.mixed(parts, self._shares.tolist())

        def masses(part: slice, values: Array) -> Array:
            return self._shares @ [each(part, values) for each in exact]

        heavy = [each for request in requests for each in request.lacks_moments]
        return Request(
            requests[0].index, discrete, masses if len(exact) == len(requests) else None, heavy
        )

    @property
    def _has_probabilities(self) -> bool:
        """Votes of support vector machines are shares too."""
        return True

    def __repr__(self) -> str:
        heading = f"Average of {counted(len(self.fits), 'fit')} of {self._response.expression.text}"
        table = self.summary().to_string(float_format="{:.3f}".format)
        return f"{heading}, {len(self._rows):,} rows; weights {self._method}\n\n{table}"

    def _read(self, data: object, names: Sequence[str]) -> Table:
        weights = [x for fit in self._used.values() for x in fit._response.noise_columns]
        weights += filter(None, [self._response.freq_weights])
        source = open_source(data, names, weights)
        wanted = dict.fromkeys([*names, *(name for name in weights if name in source.names)])
        return source.table(wanted, self._group_columns, self._all_rows.types)

    def _owners(self, count: int) -> Array:
        """Deal so many draws among the fits, by their shares."""
        return np.searchsorted(np.cumsum(self._shares)[:-1], (np.arange(count) + 0.5) / count)

    def _restated(self, fit: Forecaster, kind: str, values: Array) -> Array:
        return self._restaters[fit](values) if kind in ("mean", "response") else values

    def _mixed(self, log_densities: Array) -> Array:
        return special.logsumexp(log_densities + np.log(self._shares)[None], axis=1)

    def _check_kind(self, kind: str) -> None:
        require_choice("kind", kind, KINDS)
        scales = {(f._response.family.link, f._response.form) for f in self._used.values()}
        if kind in ("quantile", "survival") and len({form for _, form in scales}) > 1:
            raise BayesfoundError("These fits code the classes in different ways. Use kind='mean'.")
        if kind == "link" and len(scales) > 1:
            raise BayesfoundError("These fits have different links. Use kind='mean'.")
