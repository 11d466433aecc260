"""A formula that lists columns, and its training rows as points."""

from dataclasses import dataclass

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, require_choice
from bayesfound.base.records import record
from bayesfound.data.sources import open_source
from bayesfound.data.table import Table
from bayesfound.families import get_family
from bayesfound.formula.expressions import Call, Expression, columns_in, numbers
from bayesfound.formula.parser import GROUP, parse_formula
from bayesfound.model.assembly import read_training
from bayesfound.model.censoring import Limits
from bayesfound.model.response import Response
from bayesfound.terms import TERM_CALLS
from bayesfound.terms.encoding import (
    Encoder,
    Encoding,
    Levels,
    is_boolean,
    is_categorical,
    side_by_side,
)


@record("points", "formula response rows encodings notes picks_by_rank")
@dataclass(frozen=True, eq=False)
class Sample:
    """The training rows as points, with one coordinate for each column that the formula gives."""

    formula: str
    response: Response
    rows: Table
    encodings: tuple[Encoding, ...]
    notes: tuple[str, ...]
    picks_by_rank: bool = False  # Fits saved before 0.6 picked rows by a hash of their values.

    @classmethod
    def read(cls, formula: object, data: object, event: object, missing: str) -> Sample:
        require_choice("missing", missing, ("drop", "error"))
        if not isinstance(formula, str):
            raise BayesfoundError(
                "The formula must be a string, such as 'y ~ a + b', before the data."
            )
        parsed = parse_formula(formula, TERM_CALLS)
        [(observed, _, products)], training, notes = read_training([parsed], data, [], missing)
        for first, *others in products:
            if others or (isinstance(first, Call) and first.function in (*TERM_CALLS, GROUP)):
                raise BayesfoundError(
                    f"{':'.join(f.text for f in (first, *others))} is a term of a Model. Here the "
                    "formula only lists the columns that say how near two rows are: 'y ~ a + b'."
                )
        if not products:
            raise BayesfoundError(f"{formula!r} has no predictor. Add one, as in 'y ~ x'.")
        if Limits.of(observed):
            raise BayesfoundError(f"{observed.text} needs a family. Use a Model.")
        observed, table = training.freeze(observed), training.table
        family = get_family(_family_of(observed, table), None, False)
        response = Response(observed, family, None, None, None).learned(table, event)
        encodings = Encoder(training).side_by_side(
            [factor for (factor,) in products], "The formula"
        )
        sample = cls(formula, response, table, encodings, tuple(notes), picks_by_rank=True)
        limits.check_array(
            len(table) * len(sample.names), "The points", "Use fewer columns or levels."
        )
        return sample

    @property
    def names(self) -> list[str]:
        return [name for encoding in self.encodings for name in encoding.names]

    @property
    def factors(self) -> tuple[str, ...]:
        return columns_in(*(each.expression for each in self.encodings if each.levels))

    def points(self, table: Table) -> Array:
        return side_by_side(self.encodings, table)

    def table(self, data: object, with_response: bool = False) -> tuple[Table, Array]:
        """Return the rows that are asked for, and a mask of the complete ones."""
        table, read = self.rows, [encoding.expression for encoding in self.encodings]
        if data is not None:
            names = columns_in(*read, *[self.response.expression] * with_response)
            table = open_source(data, names).table(names, trained=self.rows.types)
        return table, ~table.missing(table.columns)[0]


def _family_of(observed: Expression, table: Table) -> str:
    if is_categorical(observed, table):
        count = len(Levels.found_in(observed, table).values)
        return "bernoulli" if count == 2 and not isinstance(observed, Call) else "categorical"
    values = numbers(observed, table)
    is_binary = np.isin(values, (0, 1)).all() and np.ptp(values) > 0
    return "bernoulli" if is_binary or is_boolean(observed, table) else "gaussian"
