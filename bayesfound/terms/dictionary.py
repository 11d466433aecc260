"""What ``rbf``, ``gp`` and ``nn`` share: weighted sums of functions of a point in space."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.data.selection import read_weights
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call, columns_in
from bayesfound.terms.base import Block, Component, Penalty, Term, Training
from bayesfound.terms.encoding import Encoding, encode_arguments, side_by_side

_FAR = 3.0  # From the median, in distances between the first decile and the ninth.
_TYPICAL_REACH = 0.8  # Of the points' root mean square distance from their centre.


@record("input_space", "variables encodings centre sd unit")
@dataclass(frozen=True, eq=False)
class InputSpace:
    """Some columns as points: (values − `centre`)/`unit`. `sd` is in the data's units."""

    variables: tuple[str, ...]
    encodings: tuple[Encoding, ...]
    centre: Array
    sd: Array
    unit: Array

    @classmethod
    def learn(cls, call: Call, training: Training) -> InputSpace:
        """Return the space in which every column that varies has mean 0 and variance 1.

        Far outliers are pulled in for that, or one of them would shrink the rest to a point.
        """
        table, encodings = training.table.loaded_for(call.text), encode_arguments(call, training)
        width = sum(len(encoding.names) for encoding in encodings)
        limits.check_array(len(table) * width, f"The points of {call.text}", "Use fewer columns.")
        values, counts = side_by_side(encodings, table), read_weights(training.freq_weights, table)
        low, middle, high = _deciles(values, counts)
        reach = np.where(high > low, _FAR * (high - low), np.inf)
        values = np.clip(values, middle - reach, middle + reach)
        centre = np.average(values, axis=0, weights=counts)
        sd = np.sqrt(np.average((values - centre[None]) ** 2, axis=0, weights=counts))
        is_constant = np.ptp(values, axis=0) == 0
        if is_constant.all():
            raise BayesfoundError(f"The columns of {call.text} never vary. Remove the term.")
        sd[is_constant] = 1
        return cls(columns_in(call), encodings, centre, sd, sd)

    def points(self, table: Table) -> Array:
        values = side_by_side(self.encodings, table)
        return (values - self.centre[None]) / self.unit[None]


@dataclass(frozen=True, eq=False)
class Dictionary(Term):
    """Its weights have J = ‖β‖², and τ is the prior sd of each."""

    label: str
    space: InputSpace
    lam: float | None

    @property
    def variables(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.space.variables

    def is_centred(self, has_levels: bool) -> bool:
        return True

    @abstractmethod
    def columns(self, points: AnyArray) -> AnyArray: ...

    def inputs(self, table: Table) -> Array:
        return self.space.points(table)

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        return [
            Block(self.label, np.eye(self.width), (Penalty(self.label, self.lam),), is_raw=True)
        ]


@dataclass(frozen=True, eq=False)
class Radial(Dictionary):
    """Functions of the distance to some centres, which fall off over the kernel's `reach`.

    The user calls the reach a width; here `width` counts columns. `typical` is a likely reach if
    that is to be learned, and None if it was given.
    """

    reach: AnyArray
    typical: float | None

    @abstractmethod
    def at(self, reach: AnyArray) -> Self:
        """Return the term with the same centres and another reach, in NumPy or in JAX."""

    @abstractmethod
    def placed(self, table: Table, reach: float, most: int | None = None) -> Self:
        """Return the term at this reach, on the centres that it then needs, or `most` of them."""


@dataclass(frozen=True, eq=False)
class Kernel(Radial):
    """A radial term that spans its kernel's whole space, unless `most` limits its centres."""

    most: int | None

    @abstractmethod
    def through(self, centres: Array, weights: Array) -> Self:
        """Return the term whose one column is Σ weightsᵢ·k(centresᵢ, u)."""


@dataclass(frozen=True, eq=False)
class Nonlinear(Dictionary):
    """A function that is not linear in its weights. Its columns are its slopes at `anchor`.

    `unit` is that of the predictor, in which all the weights are measured.
    """

    anchor: Array
    unit: float

    is_linear = False

    @abstractmethod
    def values(self, points: AnyArray, weights: AnyArray) -> AnyArray:
        """Map weights of shape (width, ...) to (rows, ...), in NumPy or in JAX."""

    @abstractmethod
    def start(self, rng: np.random.Generator) -> Array:
        """Return random weights from which to search for a mode."""

    def in_units(self, unit: float) -> Self:
        return replace(self, anchor=unit * self.anchor, unit=unit)

    def remainder(self, points: Array) -> Array:
        """Return the tangent's value where the weights are 0."""
        return self.values(points, self.anchor) - self.columns(points) @ self.anchor

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        penalty = Penalty(self.label, self.lam, np.ones(self.width))  # An array is never rotated.
        return [Block(self.label, np.eye(self.width), (penalty,), is_raw=True)]


def _deciles(values: Array, counts: Array) -> Array:
    """Return the first, fifth and ninth of each column."""
    weights = None if (counts == counts[0]).all() else counts
    return np.quantile(values, [0.1, 0.5, 0.9], axis=0, weights=weights, method="inverted_cdf")


def with_widths(
    call: Call, space: InputSpace, given: object, lam: float | None
) -> tuple[InputSpace, float, float | None]:
    """Return the space of a radial term, its reach, and the typical reach if that is learned.

    A learned reach is in the first column's units, and the others' go with their spreads.
    """
    count, sd = len(space.centre), space.sd
    if given is None:
        if lam in (0, np.inf):
            raise BayesfoundError(f"With that lam, {call.text} cannot learn a width. Give one.")
        typical = _TYPICAL_REACH * float(sd[0]) * count**0.5
        return replace(space, unit=sd / sd[0]), typical, typical
    widths = given if isinstance(given, tuple) else (given,) * count
    if len(widths) != count or not all(
        isinstance(w, int | float) and not isinstance(w, bool) and 1e-100 < w < 1e100
        for w in widths
    ):
        raise BayesfoundError(
            f"In {call.text}, width must be a positive number, or one for each of its {count} "
            "columns. Leave it out to have it learned."
        )
    return replace(space, unit=np.array(widths, float)), 1, None


def radials_in(terms: Iterable[Component]) -> list[Radial]:
    return [term for term in terms if isinstance(term, Radial)]


def kernels_in(terms: Iterable[Component]) -> list[Kernel]:
    return [term for term in terms if isinstance(term, Kernel)]


def networks_in(terms: Iterable[Component]) -> list[Nonlinear]:
    return [term for term in terms if isinstance(term, Nonlinear)]
