"""An effect's values along a grid, with their bands and the probabilities of their signs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from bayesfound.base.errors import BayesfoundError, listing, require_integer
from bayesfound.base.names import resolve
from bayesfound.data.table import Values
from bayesfound.results.estimands.curves import STATISTICS, Curves
from bayesfound.results.estimands.grid import Domain, Grid
from bayesfound.results.tables import wide_frame


@dataclass(frozen=True, eq=False)
class Estimand:
    """What an effect is of: a function of some `columns`, the first of which it runs along."""

    domain: Domain
    columns: tuple[str, ...]
    known: Sequence[str]  # The columns that may be set.
    evaluate: Callable[[Grid], Curves]
    classes: pd.Index | None = None
    held: Mapping[str, float] = field(default_factory=dict)


def build_grid(estimand: Estimand, at: Any, by: Any, derivative: int, relative_to: Any) -> Grid:
    domain, known = estimand.domain, {name: name for name in estimand.known}
    # The first column that can vary smoothly leads, as x does in f:x.
    columns = sorted(estimand.columns, key=domain.is_discrete)
    first = columns[0]
    listed = by if isinstance(by, list | tuple) else [] if by is None else [by]
    across = [resolve(name, known, "by") for name in listed]
    if first in across:
        raise BayesfoundError(f"The effect already runs along {first}. Give by another column.")
    if isinstance(at, pd.DataFrame):
        at = {name: values.unique() for name, values in at.items()}
    given = at if isinstance(at, Mapping) else {} if at is None else {first: at}
    given = {resolve(name, known, "at"): values for name, values in given.items()}
    grid = Grid.over(domain, columns, across, estimand.held, given)

    if relative_to is not None:
        others = across or [n for n in [*columns, *given] if n != first and domain.is_discrete(n)]
        if not isinstance(relative_to, Mapping):
            relative_to = {others[0] if others else first: relative_to}
        reference = _reference(domain, relative_to, grid.index.names)
        grid = grid.relative_to(reference, keeps_zeros=first in reference)
    if require_integer("derivative", derivative, 0) > 2:
        raise BayesfoundError(f"derivative must be 0, 1 or 2, not {derivative}.")
    if derivative and domain.is_discrete(first):
        raise BayesfoundError(
            f"{first} has levels, so it has no derivative. Compare them with relative_to=."
        )
    if derivative:
        grid = grid.differentiated(first, derivative, domain.extent(first, grid.points))
    return grid


def _reference(domain: Domain, given: Mapping[Any, Any], shown: Sequence[Any]) -> dict[str, Values]:
    if not given or not set(given).issubset(shown):
        raise BayesfoundError(f"relative_to must give a value to some of {listing(shown)}.")
    reference = {name: domain.read(name, value, "relative_to") for name, value in given.items()}
    if any(len(values) > 1 for values in reference.values()):
        raise BayesfoundError("relative_to takes one value of a column. Give just one.")
    return reference


def effect_frame(estimand: Estimand, grid: Grid, prob: float, simultaneous: bool) -> pd.DataFrame:
    values = estimand.evaluate(grid).combined(grid.weights).summary(prob, simultaneous)
    return wide_frame(values, grid.index, pd.Index(STATISTICS), estimand.classes)
