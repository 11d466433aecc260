"""Gaussian noise: y ~ N(η, σ²/w)."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from numpyro.distributions import Distribution, Normal

from bayesfound.arrays import AnyArray
from bayesfound.errors import require_choice


@dataclass(frozen=True)
class Gaussian:
    link: str = "identity"
    name = "gaussian"
    parameters = ("sigma",)

    def __post_init__(self) -> None:
        require_choice("link", self.link, ["identity"])

    def mean(self, predictor: AnyArray) -> AnyArray:
        return predictor

    def distribution(
        self, predictor: AnyArray, parameters: Mapping[str, AnyArray], precision: AnyArray
    ) -> Distribution:
        # Not validated: a row with a missing predictor must give NaN, not an exception.
        return Normal(predictor, parameters["sigma"] / jnp.sqrt(precision), validate_args=False)
