"""The contract that every component meets."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.names import without_spaces
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call, Expression, constant, freeze
from bayesfound.priors.scalar import Prior

_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Training:
    """What a term may learn from: the rows, their frequency weights, and the other terms.

    The rows may not be in memory. A term reads them by `table.fold`, or else says that it cannot
    with `table.loaded_for`.
    """

    table: Table
    freq_weights: str | None
    factors: tuple[Expression, ...]  # Of every term in the formula.
    flat: Collection[str] = ()  # The names that were given flat priors, with "*" for the rest.

    def is_flat(self, call: Call) -> bool:
        """Whether this term, or its scale, was given a flat prior."""
        own = without_spaces(label_of(call)).removesuffix(")")
        return any(x in ("*", call.function) or own in without_spaces(x) for x in self.flat)

    def freeze(self, expression: Expression) -> Expression:
        return freeze(expression, self.table, self.freq_weights)


@dataclass(frozen=True, eq=False)
class Penalty:
    """J = Σ weights·β², weighed by `lam`, or by a learned amount if that is None."""

    label: str
    lam: float | None
    weights: Array | float = 1.0
    is_plain: bool = True  # Whether it is the J that a given `lam` would weigh.


class Sparsity(Protocol):
    """A prior with heavier tails than a normal's: each βⱼ ~ N(0, sd²) has its own local scale.

    Instances are hashable, because compiled kernels take them as static arguments.
    """

    @property
    def slope(self) -> float | None:
        """c if, over the local scales, −log p(β) = c·‖β‖₁/τ. None if it has no mode."""

    @property
    def is_heavy_tailed(self) -> bool:
        """Whether the local scales range over orders of magnitude."""

    def unit(self, count: int) -> float:
        """Return what τ = 1 stands for: that root mean square of the whole contribution."""

    def defaults(self, spread: float, count: int, observations: float) -> Mapping[str, Prior]:
        """Return the default priors of its scales by name, ``"tau"`` first."""

    def local_prior(self) -> Distribution: ...

    def sd(self, local: AnyArray, scales: Sequence[AnyArray]) -> AnyArray: ...


@dataclass(frozen=True, eq=False)
class Crossing:
    """The columns `names`, which are the products of some factors' columns, the first fastest.

    Each of `codings` has a row for each of a factor's levels, or is the identity for numbers.
    Columns that span the constant have no `factors`, since every other term contains them.
    """

    names: tuple[str, ...]
    factors: frozenset[str]
    codings: tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class Block:
    """Coefficients β that enter the predictor as (the term's columns) @ `transform` @ β.

    A raw block is neither centred nor rescaled, so its prior stays the same if its columns change.
    """

    label: str
    transform: Array
    penalties: tuple[Penalty, ...] = ()
    sparsity: Sparsity | None = None
    is_raw: bool = False
    crossings: tuple[Crossing, ...] = ()

    @property
    def is_free(self) -> bool:
        return all(penalty.lam == 0 for penalty in self.penalties)

    @property
    def active(self) -> tuple[Penalty, ...]:
        """The penalties that shrink: neither absent nor infinite."""
        shrinking = (each for each in self.penalties if each.lam not in (0, np.inf))
        return tuple(shrinking) if self.transform.shape[1] else ()


class Component(ABC):
    """A part of the predictor. Its state is learned once, from a `Training`, and then frozen.

    Its design is dense columns, as a `Term`'s is, or an `IndexedTerm`'s indices and weights.
    """

    label: str
    variables: tuple[str, ...]  # The data columns whose values it reads.
    # Whether its effects are a sample from a population, which a prediction may draw afresh.
    is_population: ClassVar[bool] = False

    @property
    @abstractmethod
    def description(self) -> str:
        """A few words for the model's print-out."""

    @property
    def naming(self) -> tuple[str, ...]:
        """The data columns that only name its groups, and so may hold any new label."""
        return ()

    @property
    def coef_names(self) -> tuple[str, ...]:
        """Its coefficients' names if they belong in `coef`; else empty."""
        return ()

    @property
    def held(self) -> Mapping[str, float]:
        """The columns that its own curve takes at one value, as that of z·f(x) takes z at 1."""
        return {}

    def is_centred(self, has_levels: bool) -> bool:
        """Whether its curve is shown less its mean. A smooth has none, and a factor a baseline."""
        return bool(self.coef_names) and not has_levels

    def copies_rows(self, table: Table) -> bool:
        """Whether it is made of training rows, which a saved fit then gives away."""
        return False


class Term(Component):
    """A component with dense columns, which are reduced and laid out with all the others'."""

    # False if its columns are only its slopes at some weights.
    is_linear: ClassVar[bool] = True
    enlargement: ClassVar[str] = "Raise k; try doubling it."

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of its columns."""

    @abstractmethod
    def inputs(self, table: Table) -> Array:
        """Return an array with one row for each row of a table that has nothing missing."""

    def columns(self, inputs: Array) -> Array:
        """Map inputs to shape (rows, width)."""
        return inputs

    @property
    def is_plain(self) -> bool:
        """Whether its inputs are its columns, which are then measured from a typical row."""
        return type(self).columns is Term.columns

    @abstractmethod
    def blocks(self, root: Array, ones: Array) -> list[Block]:
        """Split the columns into blocks, unpenalised first, given their training moments.

        `root` (any, width) and `ones` (any,) stand for the columns and the constant: their inner
        products are the weighted means of products over the training rows.
        """

    @property
    def spline_margins(self) -> Sequence[Any]:
        """The `Margin` of each axis along which it is known only within the training range."""
        return ()

    def remainder(self, inputs: Array) -> Array | float:
        """Return what it adds besides its columns."""
        return 0.0

    def in_units(self, unit: float) -> Self:
        """Return it for a predictor of this typical size. Its columns must stay as they are."""
        return self


def options(call: Call, defaults: Mapping[str, Any], symbolic: tuple[str, ...] = ()) -> dict:
    """Return a call's keyword values over their defaults; `symbolic` ones stay expressions."""
    values = dict(defaults)
    for name, value in call.keywords.items():
        if name not in defaults:
            raise BayesfoundError(
                f"{call.text} has no option {name!r}. Its options are {listing(defaults)}."
            )
        is_kept = name in symbolic and value.text != "None"
        values[name] = value if is_kept else constant(value, call.text)
    return values


def label_of(call: Call) -> str:
    return f"{call.function}({', '.join(argument.text for argument in call.arguments)})"


def check_lam(call: Call, lam: object) -> float | None:
    if lam is None:
        return None
    if isinstance(lam, bool) or not isinstance(lam, int | float) or not lam >= 0:
        raise BayesfoundError(
            f"In {call.text}, lam must be a number of at least 0. Leave it out to have it learned."
        )
    return float(lam)


def orthogonalising(columns: Array, leading: int) -> Array:
    """Return the transform that makes each column orthogonal to the `leading` ones before it.

    Where those are unpenalised, J stays as it is, and τ comes to measure only what they lack.
    """
    transform, left = np.eye(columns.shape[1]), columns.copy()
    for j in range(leading):
        # In a level with one value of x, what is left of a slope is rounding error.
        if np.linalg.norm(left[:, j]) > _ROUNDING * np.linalg.norm(columns[:, j]):
            overlap = left[:, j] @ left[:, j + 1 :] / (left[:, j] @ left[:, j])
            transform[:, j + 1 :] -= np.outer(transform[:, j], overlap)
            left[:, j + 1 :] -= np.outer(left[:, j], overlap)
    return transform
