"""What everything that predicts has, whether it is a model's fit, neighbours or an average."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, require_choice, require_share, warn
from bayesfound.data.streamed import Streamed
from bayesfound.data.table import Table, Withheld
from bayesfound.io.netcdf import write
from bayesfound.model.response import Response
from bayesfound.results.checks.distribution import check_distribution
from bayesfound.results.checks.findings import Checks, Finding
from bayesfound.results.checks.patterns import check_patterns
from bayesfound.results.checks.residuals import Residuals
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.effects import Estimand, build_grid, effect_frame
from bayesfound.results.estimands.estimates import Estimates
from bayesfound.results.estimands.hypothesis import hypothesis
from bayesfound.results.estimands.question import Prediction, Question
from bayesfound.results.prediction import losses
from bayesfound.results.prediction.deciding import decide_numbers
from bayesfound.results.prediction.losses import Loss
from bayesfound.results.prediction.quantity import AVERAGED_KINDS
from bayesfound.results.prediction.weighted import Request
from bayesfound.results.tables import wide_frame

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

SUMMARY_COLUMNS = pd.Index(["estimate", "sd", "lower", "upper"])
_SAVED_VALUES = 2**25  # Streamed rows with more values are left out of a saved fit.


class Forecaster(ABC):
    """`_rows` are the training rows. `options` are `predict`'s, such as ``groups``."""

    _response: Response
    _rows: Table

    report: Callable[..., Path]
    plot: Callable[..., "Figure"]

    @abstractmethod
    def predict(
        self, data: object = None, *, kind: str = "mean", prob: float = 0.95, **options: Any
    ) -> pd.DataFrame: ...

    @abstractmethod
    def log_density(self, data: object = None) -> pd.Series: ...

    @abstractmethod
    def loo(self, group: object = None) -> Any:
        """Return the log predictive density of each observation or group, left out in turn."""

    @property
    @abstractmethod
    def _variables(self) -> tuple[str, ...]:
        """The data columns that it predicts from."""

    @abstractmethod
    def _examine(self, data: object = None) -> Residuals:
        """Return the residuals behind `check`."""

    @abstractmethod
    def _prediction(self, kind: str, **options: Any) -> Prediction:
        """Return what `means`, `slopes` and a column's `effect` average."""

    @abstractmethod
    def _require_rows_removable(self) -> None:
        """Refuse if the fit would give the training rows away even when saved without them."""

    @abstractmethod
    def held_out(self) -> Array:
        """Return each training row's predicted response without it, shape (classes or 1, rows)."""

    @abstractmethod
    def _request(self, data: object, kind: str, **options: Any) -> Request:
        """Return the distributions that `predict` summarises."""

    @cached_property
    def _labels(self) -> pd.Index | None:
        """The classes, or the two values of a numeric response that has only two."""
        return self._response.labels(self._rows, 2)

    @property
    def _all_rows(self) -> Table:
        """The training rows, with every one of `_variables`."""
        return self._rows

    @property
    def _at_hand(self) -> "Forecaster":
        """This fit, with a sample in place of training rows that are not in memory."""
        return self

    @property
    def _has_probabilities(self) -> bool:
        return self._response.family.is_normalised

    def decide(
        self,
        data: object = None,
        *,
        loss: Loss,
        actions: Iterable[Any] | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Return each row's `decision`, the action with the least `expected_loss`.

        Parameters
        ----------
        loss
            ``"squared"`` gives the predictive mean, ``"absolute"`` the median and ``"zero_one"``
            the likeliest class or count. A DataFrame of costs has a row for each true class and a
            column for each action. A function takes (truth, action).
        actions
            The choices under a function; by default the classes, or else any number.
        options
            As for `predict`, such as ``groups``.
        """
        kind = losses.kind_of(loss)
        if actions is not None and kind != "function":
            raise BayesfoundError("actions is for a loss that is a function. Remove it.")
        if not self._has_probabilities and kind != "zero_one":
            raise BayesfoundError(
                f"The {self._response.family.name} family gives no probabilities, so it can only "
                "decide under loss='zero_one'. For other losses use family='bernoulli'."
            )
        if not self._classifies(loss):
            return self._decide_number(data, loss, actions, options)
        assert self._labels is not None
        chances = self._chances(data, **options)
        if kind == "squared":
            numbers = losses.label_numbers(self._labels)
            mean = chances.to_numpy() @ numbers
            variance = (chances.to_numpy() * np.subtract.outer(mean, numbers) ** 2).sum(axis=1)
            return losses.decisions(mean, variance, chances.index)
        costs = losses.cost_table(loss, self._labels, actions)
        result = losses.cheapest(
            chances.to_numpy() @ costs.to_numpy(), costs.columns, chances.index
        )
        return result if self._has_probabilities else result.assign(expected_loss=np.nan)

    def effect(
        self,
        name: str,
        *,
        at: Any = None,
        by: str | Sequence[str] | None = None,
        derivative: int = 0,
        relative_to: Any = None,
        simultaneous: bool = False,
        prob: float = 0.95,
        kind: str | None = None,
        data: object = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Return a term's own curve, or the prediction along a column averaged over the others.

        There is a row for each point, with an estimate, sd, interval and the chance of each sign.

        Parameters
        ----------
        at
            The values to run along, or a dict of values by column, which are crossed.
        by
            A column at each of whose levels, or quartiles, there is a curve.
        derivative
            0, 1 or 2, per unit of the column; a date's unit is a day.
        relative_to
            A level of `by` to subtract, or without `by` a value of the column, or a dict.
        simultaneous
            Whether the interval holds the whole curve with probability `prob`, or each point.
        kind
            ``"term"``, or as for `means`. A column's default is ``"mean"``.
        data
            The rows to average over and whose range to cover; by default the training rows.
        options
            ``groups``, ``parameter``, ``q`` and ``time``, as for `means`.
        """
        prob = require_share("prob", prob)
        if kind is not None:
            require_choice("kind", kind, (*AVERAGED_KINDS, "term"))
        estimand = self._estimand(name, kind, data, options)
        grid = build_grid(estimand, at, by, derivative, relative_to)
        return effect_frame(estimand, grid, prob, simultaneous)

    def means(
        self,
        *columns: str,
        at: Mapping[str, Any] | None = None,
        within: str | Sequence[str] | None = None,
        data: object = None,
        balanced: bool = False,
        kind: str = "mean",
        groups: str = "population",
        parameter: str | None = None,
        q: float | Sequence[float] | None = None,
        time: float | Sequence[float] | None = None,
    ) -> Estimates:
        """Give every row each combination of `columns`, and average the predictions, draw by draw.

        A factor takes all its levels, and a number its quartiles.

        Parameters
        ----------
        at
            Values by column, in place of those, or for other columns.
        within
            Columns that split the rows, instead of being set.
        data
            The rows to average over; by default the training rows.
        balanced
            Averages over a grid instead, in which other factors' levels weigh equally and
            numbers stand at their means.
        kind, parameter, q, time
            As for `predict`, except ``kind="observation"``.
        groups
            ``"population"`` integrates a group term's effects over their distribution, unless the
            call names every column that defines its groups. ``"fitted"`` keeps each row's own
            group, and ``"zero"`` is a typical one.
        """
        options = {"groups": groups, "parameter": parameter, "q": q, "time": time}
        return self._question(kind, options).means(columns, at, within, data, balanced)

    def slopes(
        self,
        x: str,
        *columns: str,
        at: Mapping[str, Any] | None = None,
        within: str | Sequence[str] | None = None,
        data: object = None,
        balanced: bool = False,
        kind: str = "mean",
        groups: str = "population",
        parameter: str | None = None,
        q: float | Sequence[float] | None = None,
        time: float | Sequence[float] | None = None,
    ) -> Estimates:
        """Average the prediction's derivative in `x`, at each row's own value, as `means` does."""
        options = {"groups": groups, "parameter": parameter, "q": q, "time": time}
        return self._question(kind, options).slopes(x, columns, at, within, data, balanced)

    def poststratify(
        self,
        data: object,
        *,
        weights: str,
        within: str | Sequence[str] | None = None,
        kind: str = "mean",
        groups: str = "fitted",
        parameter: str | None = None,
        q: float | Sequence[float] | None = None,
        time: float | Sequence[float] | None = None,
    ) -> Estimates:
        """Average the predictions for a population's cells, whose sizes `weights` names.

        Groups keep their fitted effects, and one never seen gets a draw. With
        ``groups="population"``, those whose columns `data` lacks are integrated out.
        The other arguments are as for `means`.
        """
        options = {"groups": groups, "parameter": parameter, "q": q, "time": time}
        return self._question(kind, options).poststratified(data, weights, within)

    def hypothesis(self, expression: str) -> Estimates:
        """Return any formula arithmetic on the names in `summary`, as in ``"x > 2 * z"``.

        A comparison gives its left side minus its right, and its `probability`.
        """
        return hypothesis(expression, self._parameter_names, self._parameter_curves)

    def check(self, data: object = None) -> Checks:
        """Test the fit against its training rows or new ones. Each problem comes with a remedy."""
        residuals = (self._at_hand if data is None else self)._examine(data)
        found = [
            *self._sampling_checks(),
            *check_patterns(residuals),
            *check_distribution(residuals),
        ]
        return Checks(found, residuals)

    def save(self, path: str | os.PathLike[str], data: bool = True) -> None:
        """Write a netCDF file that ``bf.load`` and ArviZ open. `data` keeps the training rows."""
        if not isinstance(data, bool | np.bool_):
            raise BayesfoundError("data says whether to keep the training rows: True or False.")
        data = bool(data) and not isinstance(self._rows, Withheld)
        if not data:
            self._require_rows_removable()
        is_large = len(self._rows) * len(self._rows.types) > _SAVED_VALUES
        if data and is_large and isinstance(self._rows, Streamed):
            data = False
            warn(
                f"The {len(self._rows):,} training rows were streamed, and are left out of the "
                "saved fit, which predicts as before. To keep them, fit a table in memory."
            )
        write(self, self._stored_groups(data), path, data)

    def to_arviz(self) -> "xr.DataTree":
        """Return the observed responses. Only a model's fit has parameters to add."""
        import xarray as xr

        return xr.DataTree.from_dict(self._stored_groups(not isinstance(self._rows, Withheld)))

    def _needed(self, kind: str, groups: str) -> tuple[str, ...]:
        """Return those of `_variables` that such a prediction cannot do without."""
        return self._variables

    @property
    def _group_columns(self) -> frozenset[str]:
        """Those of `_variables` that only name groups."""
        return frozenset()

    def _sampling_checks(self) -> list[Finding]:
        return []

    def _replicates(self, positions: Array, count: int) -> Array | None:
        """Return simulated responses for some training rows, shape (count, rows), if it can."""
        return None

    def _classifies(self, loss: Loss) -> bool:
        """Whether this loss takes the response as one of `_labels`, rather than as a number."""
        is_about_labels = losses.kind_of(loss) in ("zero_one", "table")
        return bool(self._response.classes) or (is_about_labels and self._labels is not None)

    def _chances(self, data: object = None, **options: Any) -> pd.DataFrame:
        """Return the probability of each of `_labels`, as `decide` takes it."""
        estimates = self.predict(data, **options)["estimate"]
        values = np.atleast_2d(estimates.to_numpy().T)
        return pd.DataFrame(self._as_chances(values).T, estimates.index, self._labels)

    def _codes(self, table: Table) -> Array:
        """Return the place of each row's response among `_labels`, or −1."""
        assert self._labels is not None
        observed = self._response.observed(table)
        return (
            observed.astype(int)
            if self._response.classes
            else self._labels.astype(float).get_indexer(observed)
        )

    def _as_chances(self, means: Array) -> Array:
        """Map predicted means of shape (classes or 1, ...) to probabilities (labels, ...).

        Between two numbers the mean is linear in the probability, so the nearer is the likelier.
        """
        assert self._labels is not None
        if len(means) > 1:
            return means
        if not self._has_probabilities:
            means = np.heaviside(means, 0)
        elif not self._response.classes:
            low, high = self._labels.to_numpy(float)
            means = np.clip((means - low) / (high - low), 0, 1)
        return np.concatenate([1 - means, means])

    def _estimand(self, name: str, kind: str | None, data: object, options: dict) -> Estimand:
        if kind == "term":
            raise BayesfoundError("Only a model's fit has terms. Name a column, without kind.")
        return self._question(kind or "mean", options).effect(name, data)

    def _question(self, kind: str, options: dict[str, Any]) -> Question:
        require_choice("kind", kind, AVERAGED_KINDS)
        options = {name: value for name, value in options.items() if value is not None}
        if (values := several_values(options)) is None:
            prediction = self._prediction(kind, **options)
        else:
            parts = [self._prediction(kind, **options | {values.name: x}) for x in values]
            title = f"{kind} of {self._response.expression.text}"
            prediction = Prediction.side_by_side(parts, values, title)
        own = self._response
        return Question(
            prediction,
            self._all_rows,
            self._variables,
            self._group_columns,
            own.freq_weights,
            own.trials,
        )

    @property
    def _parameter_names(self) -> list[str]:
        raise BayesfoundError(
            "Neighbours and local fits have no parameters. Use means(), or a Model."
        )

    def _parameter_curves(self, names: list[str]) -> Curves:
        raise NotImplementedError

    def _stored_groups(self, has_rows: bool) -> dict[str, "xr.Dataset"]:
        """Return ArviZ's groups for a saved file."""
        import xarray as xr

        if not has_rows:
            return {}
        return {
            "observed_data": xr.Dataset({"y": ("row", self._response.observed(self._rows).copy())})
        }

    def _medians(self, data: object, options: dict[str, Any]) -> Array | None:
        """Return the predictive medians, if they are known better than from a `Request`."""
        return None

    def _decide_number(
        self, data: object, loss: Loss, actions: Iterable[Any] | None, options: dict[str, Any]
    ) -> pd.DataFrame:
        kind, known = losses.kind_of(loss), None
        if kind == "squared":
            summary = self.predict(data, kind="observation", **options)
            known, sd = summary["estimate"].to_numpy(), summary["sd"].to_numpy()
            if np.array_equal(np.isnan(known), np.isnan(sd)):
                return losses.decisions(known, sd**2, summary.index)
        elif kind == "absolute":
            known = self._medians(data, options)
        request = self._request(data, "observation", **options)
        if kind == "table" or (kind == "zero_one" and not request.masses):
            raise BayesfoundError(
                f"{self._response.expression.text} is modelled as a number, and "
                f"{'a table of costs' if kind == 'table' else 'zero-one loss'} is for classes. "
                "Use 'squared', 'absolute' or a function, or a family such as 'categorical'."
            )
        return decide_numbers(request, loss, actions, known)


def summary_frame(values: Array, index: pd.Index, classes: pd.Index | None) -> pd.DataFrame:
    """Label summaries of shape (classes or 1, rows, 4)."""
    return wide_frame(values, index, SUMMARY_COLUMNS, classes)


def several_values(options: Mapping[str, Any]) -> pd.Index | None:
    """Return the values of ``q`` or ``time``, under that name, if a list of them was given."""
    for name in ("q", "time"):
        if pd.api.types.is_list_like(given := options.get(name, 0)):
            if not len(values := pd.Index(list(given), name=name).unique()):
                raise BayesfoundError(f"{name} is empty. Give it some values.")
            return values
    return None


def for_each_value(values: pd.Index, predict: Callable[..., pd.DataFrame]) -> pd.DataFrame:
    """Join the predictions for `several_values`, as if each were a class."""
    tables = [predict(**{str(values.name): x}) for x in values]
    return summary_frame(np.array(tables), tables[0].index, values)


def indicator_summary(chance: Array, prob: float) -> Array:
    """Summarise a variable that is 1 with this probability, and otherwise 0."""
    tail = (1 - prob) / 2
    ends = (np.heaviside(chance - level, 0) for level in (1 - tail, tail))
    return np.stack([chance, np.sqrt(chance * (1 - chance)), *ends], axis=-1)
