"""A fit's prediction, averaged over rows. Means, slopes and a column's effect come from here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.errors import BayesfoundError, counted, listing
from bayesfound.base.names import resolve
from bayesfound.data.sources import open_source
from bayesfound.data.streamed import at_hand
from bayesfound.data.table import Table, Values, Withheld, as_given
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.effects import Estimand
from bayesfound.results.estimands.estimates import Estimates
from bayesfound.results.estimands.grid import Domain, Grid, Slope, distinct_rows
from bayesfound.results.estimands.population import Population

_USUAL_DRAWS = 4000


class Reads(NamedTuple):
    """The columns that a prediction needs. Those `linked` only occur in their own combinations."""

    needed: Sequence[str]
    linked: Collection[str] = ()


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a fit predicts. `evaluate` gives each point's strata in turn.

    `reads` takes the columns that the call names, since those decide which groups are averaged out.
    """

    title: str
    known: Sequence[str]  # The columns that it can depend on.
    reads: Callable[[Collection[str]], Reads]
    evaluate: Callable[[Grid, Population], Curves]
    factors: Collection[str] = ()
    classes: pd.Index | None = None
    noise: tuple[str, ...] = ()  # The columns of trials or variance weights that it would use.
    ratio_remedy: str = ""  # If it is on a scale where a ratio means nothing.

    @classmethod
    def side_by_side(cls, parts: Sequence[Prediction], values: pd.Index, title: str) -> Prediction:
        """Join predictions that differ in one option, whose `values` stand where classes would."""

        def evaluate(grid: Grid, population: Population) -> Curves:
            return Curves.stacked([own.evaluate(grid, population) for own in parts])

        return replace(parts[0], title=title, evaluate=evaluate, classes=values)


@dataclass(frozen=True, eq=False)
class Question:
    """A prediction, with what its fit knows of the columns."""

    prediction: Prediction
    training: Table
    variables: Sequence[str]  # All those of the fit.
    group_columns: Collection[str]
    freq_weights: str | None
    trials: str | None

    def effect(self, name: str, data: object) -> Estimand:
        own, name = self.prediction, self._column(name, "effect")
        population = replace(self._population(data, [name]), may_be_sampled=True)
        domain = Domain.of(at_hand(population.rows), own.factors, self.freq_weights)

        def evaluate(grid: Grid) -> Curves:
            reads = self._reads(grid, population)
            return own.evaluate(grid, population.having(reads.needed, own.noise, False).weighty())

        return Estimand(domain, (name,), own.known, evaluate, own.classes)

    def means(
        self,
        columns: Any,
        at: Any,
        within: Any,
        data: object,
        balanced: bool,
        slope: str | None = None,
    ) -> Estimates:
        named = [
            self._column(name, "means" if slope is None else "slopes") for name in _listed(columns)
        ]
        if isinstance(at, pd.DataFrame):
            at = {name: values.unique() for name, values in at.items()}
        if not isinstance(at, Mapping | None):
            raise BayesfoundError("at is a dict of values by column, such as at={'age': [30, 60]}.")
        given = {self._column(name, "at"): values for name, values in (at or {}).items()}
        population = self._population(data, [*named, *given], within)
        if twice := [x for x in named if named.count(x) > 1] + [
            x for x in population.within if x in [*named, *given]
        ]:
            raise BayesfoundError(
                f"{twice[0]} is named twice. Either set it, among the columns or in at, or split "
                "the rows by it, in within."
            )
        domain, lines = Domain(self.training, self.prediction.factors), {}
        for name in dict.fromkeys([*named, *given]):
            line = (
                domain.read(name, given[name], "at")
                if name in given
                else self._line(name, population)
            )
            lines[name] = line[~pd.Index(line).duplicated()]
        grid, title = Grid.crossing(lines, self.training.types), self.prediction.title
        if slope is not None:
            grid = replace(grid, slope=self._slope(slope, population, grid.points))
        # A column that is only held at one value needs no place in the index.
        shown = [
            x for x in lines if x in named or len(lines[x]) > 1 or not (named or population.within)
        ]
        held = [
            f"{x} = {as_given(lines[x], grid.points.types[x])[0]}" for x in lines if x not in shown
        ]
        title = f"Slope in {slope} of the {title}" if slope else title[0].upper() + title[1:]
        title += ", averaged over " + (
            "a balanced grid" if balanced else counted(len(population.rows), "row")
        )
        title += f", at {' and '.join(held)}" * bool(held)
        return self._estimates(grid, shown, population, title, balanced, False)

    def slopes(
        self, x: object, columns: Any, at: Any, within: Any, data: object, balanced: bool
    ) -> Estimates:
        return self.means(columns, at, within, data, balanced, self._column(x, "slopes"))

    def poststratified(self, data: object, weights: object, within: Any) -> Estimates:
        if data is None or not isinstance(weights, str):
            raise BayesfoundError(
                "Give a table of the population's cells, and as weights the name of its column "
                "of their sizes."
            )
        population = self._population(data, [], within, weights)
        population = replace(population, named=frozenset(population.rows.columns))
        title = (
            f"Post-stratified {self.prediction.title}, over {counted(len(population.rows), 'cell')}"
        )
        return self._estimates(
            Grid.crossing({}, self.training.types), [], population, title, False, True
        )

    def _estimates(
        self,
        grid: Grid,
        shown: Sequence[str],
        population: Population,
        title: str,
        balanced: bool,
        must_all: bool,
    ) -> Estimates:
        own, reads = self.prediction, self._reads(grid, population)
        population = population.having(reads.needed, own.noise, must_all)
        strata, population = population.strata, population.weighty()
        size = len(grid.points) * len(strata) * (1 if own.classes is None else len(own.classes))
        limits.check_array(
            size * _USUAL_DRAWS, f"The draws of {size:,} estimates", "Ask for fewer at a time."
        )
        places = population.strata_of(strata)
        curves = own.evaluate(grid, self._balanced(population, reads) if balanced else population)
        if (places < 0).any():
            curves = curves.warned(
                f"The estimate is NaN for each {listing(population.within)} whose rows all weigh 0."
            )

        def in_order(values: Any) -> Any:
            """Put the classes last."""
            rest = values.shape[2:]
            values = values.reshape(len(values), len(grid.points), len(population.strata), *rest)
            if (places < 0).any():
                values = values[:, :, places]
                values[:, :, places < 0] = np.nan
            return np.moveaxis(values, 0, 2).reshape(1, size, *rest)

        cells = _labels(grid.points, shown, False).merge(
            _labels(strata, population.within, True), "cross"
        )
        if own.classes is not None:
            name = str(own.classes.name or "class")
            classes = pd.DataFrame(
                {name + "_" * (name in cells): pd.Categorical(own.classes, own.classes)}
            )
            cells = cells.merge(classes, "cross")
        if not cells.shape[1]:
            cells = pd.DataFrame(
                {"estimand": pd.Categorical([grid.slope.name if grid.slope else "overall"])}
            )
        return Estimates(curves.rearranged(in_order), cells, title, ratio_remedy=own.ratio_remedy)

    def _reads(self, grid: Grid, population: Population) -> Reads:
        set_ = grid.points.columns.keys()
        reads = self.prediction.reads({*set_, *population.within, *population.named})
        needed = [name for name in dict.fromkeys(reads.needed) if name not in set_]
        absent = [
            x for x in needed if x in self.group_columns and x not in (population.offered or [x])
        ]
        if absent and absent[0] in reads.linked:
            raise BayesfoundError(
                f"The data has no column {listing(absent)} to say which group each row is in. "
                "Add it, or average over those groups with groups='population'."
            )
        return reads._replace(needed=needed)

    def _balanced(self, population: Population, reads: Reads) -> Population:
        domain = Domain(self.training, self.prediction.factors)
        noise = [x for x in self.prediction.noise if x in (population.offered or [x])]
        free = [x for x in dict.fromkeys([*reads.needed, *noise]) if x not in population.within]
        linked = [name for name in free if name in reads.linked]
        factors = [[name] for name in free if name not in linked and domain.is_discrete(name)]
        numbers = [name for name in free if name not in linked and [name] not in factors]
        return population.balanced([linked] * bool(linked) + factors, numbers)

    def _column(self, name: object, argument: str) -> str:
        found = resolve(name, {each: each for each in self.variables}, argument)
        if found not in self.prediction.known:
            raise BayesfoundError(
                f"The {self.prediction.title} does not depend on {found}. Choose the formula that "
                "holds it with parameter=, or keep its groups with groups=."
            )
        return found

    def _population(
        self, data: object, set_: Collection[str], within: Any = None, weights: str | None = None
    ) -> Population:
        own, types, strata = (
            self.prediction,
            self.training.types,
            tuple(dict.fromkeys(_listed(within))),
        )
        if not all(isinstance(name, str) for name in strata):
            raise BayesfoundError("within takes the name of a column, or a list of names.")
        sizes = (weights,) if weights else tuple(filter(None, [self.freq_weights, self.trials]))
        if data is None:
            if absent := [name for name in strata if name not in types]:
                raise BayesfoundError(
                    f"within names {listing(absent)}, and the fit keeps only the columns "
                    f"{listing(types)}. Pass the rows too, as data=."
                )
            return Population(self.training.whole if strata else self.training, sizes, strata)
        required = [*strata, *filter(None, [weights])]
        optional = [*own.known, *sizes, *own.noise]
        wanted = [
            name
            for name in own.reads(()).needed
            if name not in set_ and name not in self.group_columns
        ]
        source = open_source(data, [*wanted, *required] or optional, optional)
        names = list(
            dict.fromkeys([*required, *(name for name in optional if name in source.names)])
        )
        rows = source.table([name for name in names if name in types], self.group_columns, types)
        more = source.table([name for name in names if name not in types], strata)
        rows = replace(
            rows, columns={**rows.columns, **more.columns}, types={**more.types, **types}
        )
        return Population(
            rows, tuple(name for name in sizes if name in names), strata, source.names
        )

    def _line(self, name: str, population: Population) -> Values:
        """Return the levels or two values that training had, or else the population's quartiles."""
        own, domain = self.training.types[name], Domain(self.training, self.prediction.factors)
        if own.kind == "boolean":
            return np.array([0.0, 1.0])
        if isinstance(self.training, Withheld):
            if own.labels:
                return domain.line(name, 3)
        elif domain.is_discrete(name) or len(np.unique(at_hand(self.training).keys(name))) == 2:
            return distinct_rows(self.training, [name]).columns[name]
        return replace(
            domain, rows=self._showing(name, population), freq_weights=self.freq_weights
        ).line(name, 3)

    def _showing(self, name: str, population: Population) -> Table:
        """Return the population's rows that have this column, or else the training rows."""
        rows = at_hand(population.rows)
        if name in rows.columns and not (gaps := rows.missing([name])[0]).all():
            return rows.take(~gaps & ~rows.missing(population.weights)[0])
        return at_hand(self.training)

    def _slope(self, name: str, population: Population, points: Table) -> Slope:
        if Domain(self.training, self.prediction.factors).is_discrete(name):
            raise BayesfoundError(
                f"{name} has levels, so it has no slope. Compare them with "
                f"means({name!r}).contrast()."
            )
        if not isinstance(self.training, Withheld):
            return Slope.of(name, at_hand(self.training).keys(name))
        return Slope.of(
            name, (points if name in points.columns else self._showing(name, population)).keys(name)
        )


def _listed(names: Any) -> list[Any]:
    """Return a name, or names in any nesting of one list, as a list."""
    if not isinstance(names, list | tuple | pd.Index):
        return [] if names is None else [names]
    return [name for each in names for name in (each if isinstance(each, list | tuple) else [each])]


def _labels(table: Table, names: Sequence[str], is_sorted: bool) -> pd.DataFrame:
    """Return some columns as the user had them, with their values in order or as they come."""
    labels = pd.DataFrame(index=pd.RangeIndex(len(table)))
    for name in names:
        own = as_given(table.columns[name], table.types[name])
        order = np.argsort(table.keys(name)) if is_sorted else slice(None)
        labels[name] = pd.Categorical(own, own[order].unique())
    return labels
