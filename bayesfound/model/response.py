"""The response: its values as numbers, its classes, and how much each row counts."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.records import record
from bayesfound.data.selection import read_weights
from bayesfound.data.streamed import SAMPLED_ROWS
from bayesfound.data.table import Table, level_text, name_rows, whole
from bayesfound.families.base import Family, Values
from bayesfound.families.links import LINKS
from bayesfound.formula.expressions import Call, Expression, columns_in, numbers
from bayesfound.model.censoring import Limits
from bayesfound.terms.encoding import Levels, is_boolean, is_categorical

_FIRST_ROWS = 1000  # They mostly show that a response has too many values, without a pass.


@record(
    "response",
    "expression family trials freq_weights var_weights classes common_weight errors constants",
)
@dataclass(frozen=True, eq=False)
class Response:
    """`classes` numbers the labels. Of two outcomes, the event is the second."""

    expression: Expression
    family: Family
    trials: str | None
    freq_weights: str | None
    var_weights: str | None
    classes: Levels | None = None
    common_weight: float | None = None  # The variance weight, if every training row had the same.
    errors: str | None = None  # The column of known standard errors.
    constants: Mapping[str, float] = field(default_factory=dict)  # The family's own.

    def learned(self, table: Table, event: object) -> Response:
        """Return this response with the classes of the training rows, which it checks."""
        kind, family, classes = self.family.response, self.family, None
        if event is not None and kind != "event":
            raise BayesfoundError(f"The {family.name} family takes no event. Remove it.")
        if self.trials is not None and kind != "successes":
            raise BayesfoundError(
                f"The {family.name} family takes no trials. Remove it, or use family='binomial'."
            )
        if kind == "event":
            classes = self._outcomes(table, event)
        elif kind == "class":
            classes = self._classes(table) if family.is_by_class else self._ordered_classes(table)
            family = family.with_classes(
                [*map(level_text, classes.values)], self._shares(classes, table)
            )
        elif (
            not self.limits
            and is_categorical(self.expression, table)
            and not _holds_numbers(self.expression, table)
        ):
            raise BayesfoundError(
                f"{self.expression.text} must hold numbers for the {family.name} family. Correct "
                "its values, or for labels use family='bernoulli', 'categorical' or 'ordinal'. "
                f"For a least-squares classifier, write I({self.expression.text} == 'label')."
            )
        response = replace(self, family=family, classes=classes)

        def check(part: Table) -> set[float]:
            response.given(part, with_censoring=True)
            weights = read_weights(self.var_weights, part)
            return {float(weights.min()), float(weights.max())} if self.var_weights else set()

        weights = table.fold(check, operator.or_, names=response.variables)
        response = replace(response, common_weight=weights.pop() if len(weights) == 1 else None)
        if not family.has_baseline:
            return response
        some = table.sample(SAMPLED_ROWS)
        ends = response.given(some, with_censoring=True)
        is_exact = ends["to"] < np.inf if "to" in ends else np.ones(len(some), bool)
        return replace(response, constants=family.constants(response.observed(some), is_exact))

    @cached_property
    def limits(self) -> Limits | None:
        return Limits.of(self.expression)

    @property
    def value(self) -> Expression:
        """What is predicted, without any censoring or truncation."""
        return self.limits.value if self.limits else self.expression

    @property
    def is_censored(self) -> bool:
        return bool(self.limits and not self.limits.is_truncation)

    @property
    def noise_columns(self) -> tuple[str, ...]:
        """The columns, besides the predictors, that a new observation's distribution may read."""
        bounds = self.limits.bound_columns if self.limits else ()
        return *filter(None, [self.precision_column, self.errors]), *bounds

    def require_uncensored(self, what: str) -> None:
        if self.is_censored:
            raise BayesfoundError(
                f"{what} needs every true response, and {self.expression.text} is censored. Score "
                "by loo() or log_density(), which allow for that."
            )

    def given(self, table: Table, with_censoring: bool = False) -> dict[str, Array]:
        """Return the family's `inputs` in each row. Only a likelihood has those of censoring."""
        given = {name: np.broadcast_to(x, len(table)) for name, x in self.constants.items()}
        if self.errors:  # Without its column, a new study's true effect is predicted.
            given["se"] = read_weights(self.errors, table, "standard errors") * (
                self.errors in table.columns
            )
        given |= self.limits.bounds(table) if self.limits else {}
        if with_censoring:
            observed = self.observed(table)
            given |= self.limits.censoring(table, observed) if self.limits else {}
            if self.errors and not self.family.parameters and not given["se"].all():
                raise BayesfoundError(
                    f"With sigma at 0, each row needs a standard error above 0, and {self.errors} "
                    f"is 0 or absent in {name_rows(table.index, given['se'] == 0)}."
                )
        return given

    def arguments(
        self, table: Table, predictors: Array, free: Array, with_censoring: bool = False
    ) -> tuple[Array, Values, Array]:
        """Return the family's η, values and precisions, for predictors of shape (K, rows, ...).

        What is equal in all the rows is given once, which saves work.
        """

        def shaped(values: Array) -> Array:
            own = values[:1] if (values == values[:1]).all() else values
            return own.reshape(-1, *[1] * (predictors.ndim - 2))

        given = {name: shaped(x) for name, x in self.given(table, with_censoring).items()}
        return *self.family.unpack(predictors, free, given), shaped(self.precisions(table))

    @property
    def variables(self) -> list[str]:
        """The data columns that it reads."""
        weights = self.trials, self.freq_weights, self.var_weights, self.errors
        return [*columns_in(self.expression), *filter(None, weights)]

    @property
    def precision_column(self) -> str | None:
        """The column that a new observation's distribution depends on."""
        return self.var_weights if self._weighs_noise else self.trials

    def observed(self, table: Table) -> Array:
        if self.classes:
            return self.classes.codes(table).astype(float)
        values = (
            self.limits.observed(table, self.family)
            if self.limits
            else numbers(self.expression, table)
        )
        values = values if self.family.is_continuous else whole(values)
        self._require(self.family.allows(values, self.precisions(table)), values, table)
        return values

    def transformed(self, table: Table) -> Array:
        """Return the response under its family's `transform`."""
        return LINKS[self.family.transform].forward(self.observed(table))

    def log_jacobians(self, table: Table) -> Array:
        """Return the log of each row's density over that of its `transformed` value."""
        return -np.log(LINKS[self.family.transform].slope(self.transformed(table)))

    @property
    def many_classes(self) -> pd.Index | None:
        """The classes, if a prediction has a value for each."""
        return self.classes.values if self.classes and self.family.response == "class" else None

    @property
    def form(self) -> tuple[object, ...]:
        """Equal for responses whose predicted means are the same quantity."""
        return (self.family.response, *map(str, self.classes.values)) if self.classes else ()

    def targets(self, table: Table) -> Array:
        """Return what predictions aim at, shape (classes or 1, rows): indicators, or the values."""
        observed, classes = self.observed(table)[None], self.many_classes
        return observed if classes is None else 1.0 * (observed == np.arange(len(classes))[:, None])

    def labels(self, table: Table, most: int) -> pd.Index | None:
        """Return the classes, or a number's values if it has two, or up to `most` whole ones."""
        if self.classes:
            own = table.types[columns_in(self.expression)[0]]
            originals = dict(zip(own.labels, own.originals, strict=False))
            return pd.Index([originals.get(label, label) for label in self.classes.values.tolist()])
        first = table.take(slice(_FIRST_ROWS))
        if (
            self.limits
            or not self.family.is_continuous
            or len(self._levels(first).values) > max(most, 2)
        ):
            return None
        values = self._levels(table).values
        numbers = np.asarray(pd.to_numeric(values), float)
        is_few = len(values) == 2 or (2 < len(values) <= most and not (numbers % 1).any())
        return pd.Index(pd.to_numeric(values)).sort_values() if is_few else None

    def counts(self, table: Table) -> Array:
        """Return how many observations each row stands for."""
        return read_weights(self.freq_weights, table)

    def sizes(self, table: Table) -> Array:
        """Return what each row counts for in an average: its frequency weight times its trials."""
        return self.counts(table) * read_weights(self.trials, table)

    def count(self, table: Table) -> float:
        """Return how many observations all the rows stand for."""
        if self.freq_weights is None:
            return float(len(table))
        return float(table.fold(lambda part: self.counts(part).sum(), names=[self.freq_weights]))

    def precisions(self, table: Table) -> Array:
        """Return each row's number of trials, or its variance weight if the family has a scale."""
        weights = read_weights(self.precision_column, table)
        weights = whole(weights) if self.trials else weights
        if self.trials and (broken := weights != np.round(weights)).any():
            raise BayesfoundError(
                f"The trials {self.trials!r} are not whole numbers in "
                f"{name_rows(table.index, broken)}. Correct those rows."
            )
        if not self.trials and (weights == 0).any():
            raise BayesfoundError(
                f"The variance weight {self.var_weights!r} is 0 in "
                f"{name_rows(table.index, weights == 0)}. Give those rows a positive weight."
            )
        return weights

    def as_responses(self, means: Array, table: Table) -> Array:
        """Put means of shape (any, rows) in the response's units: a chance times its trials."""
        return means * self.precisions(table)[None] if self.trials else means.copy()

    def powers(self, table: Table) -> Array:
        """Return the variance weights of a family with no scale: they multiply its log density."""
        return read_weights(None if self._weighs_noise else self.var_weights, table)

    def weights(self, table: Table) -> Array:
        """Return each row's whole weight, relative to one observation of unit precision."""
        return self.counts(table) * self.precisions(table) * self.powers(table)

    @property
    def _weighs_noise(self) -> bool:
        return self.family.is_continuous and self.family.has_scale

    def _shares(self, classes: Levels, table: Table) -> Array:
        def sums(part: Table) -> Array:
            return np.bincount(classes.codes(part), self.counts(part), len(classes.values))

        return (totals := table.fold(sums, names=self.variables)) / totals.sum()

    def _ordered_classes(self, table: Table) -> Levels:
        """The order is never guessed from words."""
        text, own = self.expression.text, table.types.get(self.expression.text)
        declared = self.family.declared_classes() or (own and own.declared)
        seen = self._levels(table) if declared else self._classes(table)
        if declared:
            if unlisted := [x for x in map(level_text, seen.values) if x not in declared]:
                raise BayesfoundError(
                    f"{text} has {listing(unlisted)}, which the levels lack. Add them, or correct "
                    "those rows."
                )
            if len(declared) > limits.CLASSES:
                raise BayesfoundError(
                    f"There are {len(declared):,} levels, and the limit is {limits.CLASSES}. "
                    "Merge some."
                )
            values = pd.Index(declared)
            is_numeric = seen.values.dtype.kind in "fiu"
            return replace(
                seen, values=pd.to_numeric(values, errors="coerce") if is_numeric else values
            )
        if seen.values.dtype.kind in "fiub" or (own and (own.is_ordered or own.codes)):
            return seen
        if (codes := pd.to_numeric(seen.values, errors="coerce")).hasnans:
            raise BayesfoundError(
                f"The classes of {text} have no order: {listing(seen.values)}. Give one, lowest "
                "first, with family=bf.Ordinal([...]), or make the column an ordered categorical."
            )
        return replace(seen, values=seen.values[np.argsort(codes)])

    def _require(self, is_allowed: Array, values: Array | pd.Categorical, table: Table) -> None:
        if not is_allowed.all():
            first = values[~is_allowed][0]
            raise BayesfoundError(
                f"{self.expression.text} cannot be used in {name_rows(table.index, ~is_allowed)}, "
                f"as where it is {listing([first])}: the {self.family.name} family needs "
                f"{self.family.support}."
            )

    def _levels(self, table: Table) -> Levels:
        return Levels.found_in(Call(self.expression.text, "C", (self.expression,)), table)

    def _classes(self, table: Table) -> Levels:
        levels = self._levels(table)
        if not 2 <= len(levels.values) <= limits.CLASSES:
            raise BayesfoundError(
                f"A classifier takes 2 to {limits.CLASSES} classes, and "
                f"{self.expression.text} has {len(levels.values):,}: {listing(levels.values, 5)}. "
                "Merge rare classes, add rows of another, or model it as a number."
            )
        return levels

    def _outcomes(self, table: Table, event: object) -> Levels:
        first = table.take(slice(_FIRST_ROWS))
        levels = self._levels(first if len(self._levels(first).values) > 2 else table)
        seen, values = sorted(levels.values.tolist()), levels.observed(first)

        def require(allows: Callable[[Array], Array]) -> None:
            def check(part: Table) -> int:
                self._require(allows(own := levels.observed(part)), own, part)
                return 0

            table.fold(check, names=columns_in(self.expression))

        if _has_codes(self.expression, table):  # The event is the one with the higher code.
            seen = levels.values.tolist()
        elif is_boolean(self.expression, table):
            seen = [False, True]
        elif not isinstance(values, pd.Categorical) and set(whole(np.array(seen, float))) <= {0, 1}:
            seen = [0, 1]
        elif not is_categorical(self.expression, table) and event is None and seen != [-1, 1]:
            require(lambda own: self.family.allows(whole(np.asarray(own)), np.ones(1)))
        if len(seen) > 2:
            commonest = pd.Series(values).value_counts().index[:2]
            require(lambda own: pd.Series(own).isin(commonest).to_numpy())
        if len(seen) < 2:
            raise BayesfoundError(
                f"{self.expression.text} is {listing(seen)} in every row, so the other outcome is "
                "unknown. Code it as 0 and 1, or add rows with the other outcome."
            )
        if event is not None:
            # A command line gives text, and a file's 0 and 1 are numbers.
            spelled = level_text(event)
            named = [
                value
                for value in seen
                if event == value or spelled in (str(value), level_text(value))
            ]
            if not named:
                raise BayesfoundError(
                    f"event={event!r} is not a value of {self.expression.text}. "
                    f"Use {seen[0]!r} or {seen[1]!r}."
                )
            seen.sort(key=lambda value: value in named)
        return Levels(levels.expression, pd.Index(seen))


def _has_codes(expression: Expression, table: Table) -> bool:
    return expression.text in table.types and bool(table.types[expression.text].codes)


def _holds_numbers(expression: Expression, table: Table) -> bool:
    labels = Levels.found_in(expression, table).values
    return _has_codes(expression, table) or bool(
        pd.notna(pd.to_numeric(labels, errors="coerce")).all()
    )
