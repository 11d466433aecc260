"""The Gaussian log likelihood from its residual sum of squares, which needs no pass."""

from dataclasses import dataclass

import jax
import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.families.links import LINKS
from bayesfound.inference.conditional import Quadratic
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import Totals, Weights


@dataclass(frozen=True, eq=False)
class Squares:
    """It answers as `RowPass` would, up to a constant: −n log σ − RSS/2σ²."""

    quadratic: Quadratic

    def value(self, latent: Array, parameters: Array) -> float:
        misfit = self.quadratic.squares(latent) * np.exp(-2 * parameters[0])
        return float(-self.quadratic.count * parameters[0] - misfit / 2)

    def expand(self, latent: Array, parameters: Array, weights: Weights | None) -> Totals:
        own, precision = self.quadratic, np.exp(-2 * parameters[0])
        misfit = max(own.squares(latent), 0) * precision
        gradient = precision * (own.slope - own.gram.times(latent - own.anchor))
        return Totals(
            self.value(latent, parameters),
            gradient,
            weights and jax.tree.map(lambda part: precision * part, own.gram),
            np.array([misfit - own.count]),
            np.array([[-2 * misfit]]),
            -2 * gradient[None],
            precision * own.count,
            0,
            0,
        )


def squares_about(anchor: Array, block: Likelihood) -> Quadratic:
    """Return a block's weighted RSS. Those of several blocks add up, but for their anchors."""
    observed, precision, powers = block.data
    observed = LINKS[block.family.transform].forward(observed)
    residual, weights = observed - block.columns.predictors(anchor)[0], precision * powers
    slope = block.transposed_times((weights * residual)[None])
    gram = block.gram(weights[None, None])
    return Quadratic(gram, None, None, slope, weights @ residual**2, powers.sum())


def anchored(anchor: Array, sums: Quadratic) -> Quadratic:
    return Quadratic.at(anchor, sums.gram, sums.slope, sums.height, sums.count)
