"""What everything that predicts has, whether it is a model's fit, neighbours or an average."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.arrays import Array
from bayesfound.data.table import Table, name_rows
from bayesfound.errors import BayesfoundError
from bayesfound.predictive import losses
from bayesfound.predictive.atoms import Atoms, Request
from bayesfound.predictive.losses import Loss
from bayesfound.response import Response

SUMMARY_COLUMNS = pd.Index(["estimate", "sd", "lower", "upper"])
_FEW_ATOMS = 200  # For a loss that must be called on one value at a time.


class Forecaster(ABC):
    """`rows` are the training rows. `options` are `predict`'s, such as ``groups``."""

    response: Response
    rows: Table

    @abstractmethod
    def predict(
        self, data: object = None, *, kind: str = "mean", prob: float = 0.95, **options: Any
    ) -> pd.DataFrame: ...

    @abstractmethod
    def log_density(self, data: object = None) -> pd.Series: ...

    @abstractmethod
    def loo(self) -> Any:
        """Return the expected log predictive density of each observation, left out in turn."""

    @abstractmethod
    def held_out(self) -> Array:
        """Return each training row's predicted response without it, shape (classes or 1, rows)."""

    @abstractmethod
    def request(self, data: object, kind: str, **options: Any) -> Request:
        """Return the distributions that `predict` summarises."""

    @cached_property
    def labels(self) -> pd.Index | None:
        """The classes, or the two values of a numeric response that has only two."""
        return self.response.labels(self.rows, 2)

    @property
    def has_probabilities(self) -> bool:
        return self.response.family.is_normalised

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
        if not self.has_probabilities and kind != "zero_one":
            raise BayesfoundError(
                f"The {self.response.family.name} family gives no probabilities, so it can only "
                "decide under loss='zero_one'. For other losses use family='bernoulli'."
            )
        if not self.classifies(loss):
            return self._decide_number(data, loss, actions, options)
        assert self.labels is not None
        chances = self.chances(data, **options)
        if kind == "squared":
            numbers = losses.label_numbers(self.labels)
            mean = chances.to_numpy() @ numbers
            variance = (chances.to_numpy() * np.subtract.outer(mean, numbers) ** 2).sum(axis=1)
            return losses.decisions(mean, variance, chances.index)
        costs = losses.cost_table(loss, self.labels, actions)
        result = losses.cheapest(
            chances.to_numpy() @ costs.to_numpy(), costs.columns, chances.index
        )
        return result if self.has_probabilities else result.assign(expected_loss=np.nan)

    def classifies(self, loss: Loss) -> bool:
        """Whether this loss takes the response as one of `labels`, rather than as a number."""
        is_about_labels = losses.kind_of(loss) in ("zero_one", "table")
        return bool(self.response.classes) or (is_about_labels and self.labels is not None)

    def chances(self, data: object = None, **options: Any) -> pd.DataFrame:
        """Return the probability of each of `labels`, as `decide` takes it."""
        estimates = self.predict(data, **options)["estimate"]
        values = np.atleast_2d(estimates.to_numpy().T)
        return pd.DataFrame(self.as_chances(values).T, estimates.index, self.labels)

    def codes(self, table: Table) -> Array:
        """Return the place of each row's response among `labels`, or −1."""
        assert self.labels is not None
        observed = self.response.observed(table)
        return (
            observed.astype(int)
            if self.response.classes
            else self.labels.astype(float).get_indexer(observed)
        )

    def as_chances(self, means: Array) -> Array:
        """Map predicted means of shape (classes or 1, ...) to probabilities (labels, ...).

        Between two numbers the mean is linear in the probability, so the nearer is the likelier.
        """
        assert self.labels is not None
        if len(means) > 1:
            return means
        if not self.has_probabilities:
            means = np.heaviside(means, 0)
        elif not self.response.classes:
            low, high = self.labels.to_numpy(float)
            means = np.clip((means - low) / (high - low), 0, 1)
        return np.concatenate([1 - means, means])

    def _medians(self, data: object, options: dict[str, Any]) -> Array | None:
        """Return the predictive medians, if they are known better than from the atoms."""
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
        request = self.request(data, "observation", **options)
        if kind == "table" or (kind == "zero_one" and not request.masses):
            raise BayesfoundError(
                f"{self.response.expression.text} is modelled as a number, and "
                f"{'a table of costs' if kind == 'table' else 'zero-one loss'} is for classes. "
                "Use 'squared', 'absolute' or a function, or a family such as 'categorical'."
            )
        function, is_slow = losses.on_arrays(loss), not losses.takes_arrays(loss)
        choices = None if actions is None else losses.listed(actions)

        def choose(part: slice, atoms: Atoms) -> Array:
            if choices is not None:
                each = np.tile(choices.to_numpy()[:, None], part.stop - part.start)
                return np.column_stack([losses.expectation(function, atoms, a) for a in each])
            if kind == "zero_one" and request.masses:
                return losses.likeliest_count(partial(request.masses, part), atoms)
            if kind == "function":
                return losses.best_number(function, atoms)
            chosen = atoms.quantiles([0.5])[0, :, 0] if known is None else known[part]
            return np.column_stack([chosen, losses.expectation(function, atoms, chosen)])

        def decide(part: slice) -> Array:
            atoms = request.atoms(part)
            result = choose(part, atoms.thinned(_FEW_ATOMS) if is_slow else atoms)
            if (failed := np.isnan(result).any(axis=1) & ~np.isnan(atoms.values[0, :, 0])).any():
                values = atoms.values[0, failed]
                raise BayesfoundError(
                    f"The loss is not finite for some responses that are predicted in "
                    f"{name_rows(request.index[part], failed)}, which run from "
                    f"{values.min():.4g} to {values.max():.4g}. Define it there, or use a family "
                    "that rules those out."
                )
            return result

        if choices is None:
            chosen, expected = request.map(decide, 2).T
            return losses.decisions(chosen, expected, request.index)
        return losses.cheapest(request.map(decide, len(choices)), choices, request.index)


def summary_frame(values: Array, index: pd.Index, classes: pd.Index | None) -> pd.DataFrame:
    """Label summaries of shape (classes or 1, rows, 4)."""
    columns = SUMMARY_COLUMNS
    if classes is not None:
        columns = pd.MultiIndex.from_product([columns, classes], names=[None, "class"])
    flat = values.transpose(1, 2, 0).reshape(len(index), len(columns))
    return pd.DataFrame(flat, index, columns, copy=False)


def indicator_summary(chance: Array, prob: float) -> Array:
    """Summarise a variable that is 1 with this probability, and otherwise 0."""
    tail = (1 - prob) / 2
    ends = (np.heaviside(chance - level, 0) for level in (1 - tail, tail))
    return np.stack([chance, np.sqrt(chance * (1 - chance)), *ends], axis=-1)


def check_prob(prob: object) -> float:
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise BayesfoundError(f"prob must lie between 0 and 1, such as 0.95, and is {prob!r}.")
    return float(prob)
