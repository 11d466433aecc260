"""``te(x, z)`` and ``ti(x, z)``: products of splines, with one roughness penalty a margin.

Margin x's penalty is ∫(∂²f/∂x²)² dx, summed over the knots of the other margins (Wood 2006).
Each margin's basis is orthonormal over its knots and diagonalises its own penalty, so the
products diagonalise them all.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call, Observed, columns_in
from bayesfound.linalg.splines import SplineBasis, roughness_basis
from bayesfound.terms.base import (
    Block,
    Penalty,
    Term,
    Training,
    check_lam,
    label_of,
    options,
    orthogonalising,
)
from bayesfound.terms.margin import Margin

DEFAULT_KNOTS = {1: 10, 2: 8, 3: 5}
_DEFAULT_KNOTS_BEYOND = 4


@record("basis/tensor", "margins")
@dataclass(frozen=True, eq=False)
class TensorBasis:
    margins: tuple[SplineBasis, ...]

    def __call__(self, inputs: Array) -> Array:
        """Evaluate at rows (u₁, u₂, ...). The last margin varies fastest."""
        parts = (basis.at(inputs[:, j]) for j, basis in enumerate(self.margins))
        return reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).reshape(len(a), -1), parts)


@record("term/te", "label variables margins lams roughness basis")
@dataclass(frozen=True, eq=False)
class Tensor(Term):
    label: str
    variables: tuple[str, ...]
    margins: tuple[Margin, ...]
    lams: tuple[float | None, ...]
    roughness: Array  # (margins, width): each column's J under each margin's penalty.
    basis: TensorBasis

    @property
    def width(self) -> int:
        return self.roughness.shape[1]

    @property
    def spline_margins(self) -> Sequence[Margin]:
        return self.margins

    @property
    def description(self) -> str:
        return " × ".join(f"({margin.description})" for margin in self.margins)

    def inputs(self, table: Table) -> Array:
        return np.vstack([margin.inputs(table) for margin in self.margins]).T

    def columns(self, inputs: Array) -> Array:
        return self.basis(inputs)

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        lams = np.array([1.0 if lam is None else lam for lam in self.lams])
        is_rough = self.roughness > 0
        allowed, penalised = ~is_rough[lams == np.inf].any(axis=0), is_rough[lams > 0].any(axis=0)
        free, rough = np.flatnonzero(~penalised), np.flatnonzero(penalised & allowed)
        order = np.append(free, rough)
        transform = np.eye(self.width)[:, order] @ orthogonalising(root[:, order], len(free))
        is_plain = all(margin.weights is None for margin in self.margins)
        penalties = tuple(
            Penalty(f"{self.label}[{margin.x.text}]", lam, weights[rough], is_plain)
            for margin, lam, weights in zip(self.margins, self.lams, self.roughness, strict=True)
        )
        straight, curved = np.hsplit(transform, [len(free)])
        return [Block(self.label, straight), Block(self.label, curved, penalties)]


def learn_tensor(call: Call, training: Training) -> Tensor:
    given, count = options(call, {"k": None, "lam": None, "period": None}), len(call.arguments)
    texts = [argument.text for argument in call.arguments]
    if not count or not all(map(columns_in, call.arguments)) or len(set(texts)) < count:
        raise BayesfoundError(
            f"{call.text} must have different columns, then named options, as in te(x, z, k=6)."
        )
    ks, lams, periods = (_by_margin(call, name, value) for name, value in given.items())
    default = DEFAULT_KNOTS.get(count, _DEFAULT_KNOTS_BEYOND)
    may_adapt = all(lam is None for lam in lams) and not training.is_flat(call)
    margins = tuple(
        Margin.learn(call, training.freeze(x), training, k, default, period, may_adapt)
        for x, k, period in zip(call.arguments, ks, periods, strict=True)
    )
    limits.check_columns(math.prod(len(m.knots) for m in margins), call.text, "Give a smaller k.")
    bases, spectra = zip(
        *(_eigenbasis(margin, training if call.function == "ti" else None) for margin in margins),
        strict=True,
    )
    return Tensor(
        label_of(call),
        columns_in(call),
        margins,
        tuple(check_lam(call, lam) for lam in lams),
        np.array([values.ravel() for values in np.meshgrid(*spectra, indexing="ij")]),
        TensorBasis(bases),
    )


def _by_margin(call: Call, name: str, value: object) -> tuple[object, ...]:
    count = len(call.arguments)
    values = value if isinstance(value, tuple) else (value,) * count
    if len(values) != count or (
        name == "period" and not all(isinstance(each, tuple | None) for each in values)
    ):
        example = "[(0, 24), None]" if name == "period" else "(5, 8)"
        raise BayesfoundError(
            f"In {call.text}, {name} needs one entry for each of the {count} columns, "
            f"as in {name}={example}."
        )
    return values


def _eigenbasis(margin: Margin, centring: Training | None) -> tuple[SplineBasis, Array]:
    """Return a margin's basis and each function's J, with mean zero over `centring` if given."""
    knots, free = margin.knots, 1 if margin.cyclic else 2
    rough, curvatures = roughness_basis(knots, margin.cyclic, margin.weights)
    values = np.hstack([np.vander(knots, free, increasing=True), rough])
    curvatures = np.pad(curvatures, [(0, 0), (free, 0)])
    if centring:
        basis = SplineBasis(knots, values, curvatures)
        observed = Observed(margin.x, centring.table, centring.freq_weights)
        totals = observed.total(lambda x: basis.at(margin.to_unit(x)).T)
        values = (values - totals / totals[0])[:, 1:]  # The first function is the constant.
        curvatures, free = curvatures[:, 1:], free - 1

    distinct = slice(len(knots) - margin.cyclic)
    transform = orthogonalising(values[distinct], free)
    _, strengths, rotation = np.linalg.svd(values[distinct] @ transform[:, free:], False)
    transform[:, free:] = transform[:, free:] @ rotation.T
    transform /= np.linalg.norm(values[distinct] @ transform, axis=0)
    roughness = np.append(np.zeros(free), strengths**-2 / margin.span**3)
    return SplineBasis(knots, values @ transform, curvatures @ transform), roughness
