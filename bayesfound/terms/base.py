"""The contract that every term meets."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.names import without_spaces
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call, Expression, constant, freeze
from bayesfound.priors.scalar import Prior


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


class Term(Protocol):
    """A part of the predictor. Its state is learned once, from a `Training`, and then frozen."""

    @property
    def label(self) -> str: ...

    @property
    def description(self) -> str:
        """A few words for the model's print-out."""

    @property
    def variables(self) -> tuple[str, ...]:
        """The data columns that it reads."""

    @property
    def width(self) -> int:
        """The number of its columns."""

    @property
    def names(self) -> tuple[str, ...]:
        """Its columns' names if their coefficients belong in `coef`; else empty."""

    @property
    def basis(self) -> Callable[[AnyArray], AnyArray] | None:
        """A map from inputs to columns, or None if they are the same. A pytree is compiled."""

    def inputs(self, table: Table) -> Array:
        """Return an array with one row for each row of a table that has nothing missing."""

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        """Split the columns into blocks, unpenalised first, given their training moments.

        `root` (any, width) and `ones` (any,) stand for the columns and the constant: their inner
        products are the weighted means of products over the training rows.
        """

    @property
    def held(self) -> Mapping[str, float]:
        """The columns that its own curve takes at one value, as that of z·f(x) takes z at 1."""


def options(call: Call, defaults: Mapping[str, Any], symbolic: tuple[str, ...] = ()) -> dict:
    """Return a call's keyword values over their defaults; `symbolic` ones stay expressions."""
    values = dict(defaults)
    for name, value in call.keywords.items():
        if name not in defaults:
            raise BayesfoundError(
                f"{call.text} has no option {name!r}. Its options are {listing(defaults)}."
            )
        values[name] = value if name in symbolic else constant(value, call.text)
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
        if np.linalg.norm(left[:, j]) > 1e-12 * np.linalg.norm(columns[:, j]):
            overlap = left[:, j] @ left[:, j + 1 :] / (left[:, j] @ left[:, j])
            transform[:, j + 1 :] -= np.outer(transform[:, j], overlap)
            left[:, j + 1 :] -= np.outer(left[:, j], overlap)
    return transform
