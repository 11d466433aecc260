"""What a prediction is of: the mean, the link or an observation, or another parameter."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice
from bayesfound.data.table import Table
from bayesfound.families.links import LINKS, Link
from bayesfound.model.latent_model import LatentModel

_DIFFERENCE = 1e-5  # In the predictor's units.


@dataclass(frozen=True, eq=False)
class Quantity:
    model: LatentModel
    kind: str
    parameter: str | None = None
    # A mean that is not the inverse link of η depends on these too. `at` gives them.
    hyperparameters: Array | None = None
    table: Table | None = None

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, ("mean", "link", "observation"))
        modelled = self.model.family.modelled
        if self.parameter is not None and self.parameter not in modelled:
            raise BayesfoundError(
                f"parameter={self.parameter!r} has no formula of its own. "
                + (f"Use {listing(modelled)}." if modelled else "See summary() for it.")
            )
        if self.kind == "observation":
            self.model.family.require_probabilities("new observations")
        if self.parameter and self.kind == "observation":
            raise BayesfoundError("A parameter has no observations. Use kind='mean' or 'link'.")

    @property
    def classes(self) -> pd.Index | None:
        """The classes, if there is a value for each."""
        return self.model.response.many_classes

    @property
    def predictor(self) -> int:
        """Which predictor it is a function of, unless it has classes."""
        return [each.parameter for each in self.model.predictors].index(self.parameter or "")

    @property
    def link(self) -> Link:
        family = self.model.family
        own = family.link_of(self.parameter) if self.parameter else family.scale_name
        return LINKS["identity" if self.kind == "link" else own]

    @property
    def is_linked(self) -> bool:
        """Whether it is a function of its own predictors alone."""
        return self.kind == "link" or bool(self.parameter) or self.model.family.is_mean_linked

    @property
    def needs_noise(self) -> bool:
        """Whether it depends on the rows' precisions, and on all of the family's parameters."""
        return self.kind == "observation" or not self.is_linked

    def at(self, hyperparameters: Array, table: Table) -> Quantity:
        """Return it for these rows, and hyperparameters of shape (any,) or (any, draws)."""
        return (
            self if self.is_linked else replace(self, hyperparameters=hyperparameters, table=table)
        )

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear function of the predictors."""
        return self.is_linked and self.link in (LINKS["identity"], LINKS["margin"])

    @property
    def is_logarithmic(self) -> bool:
        return self.link is LINKS["log"]

    def lacks_moments(self, predictor: int) -> bool:
        """Whether integrating over this predictor's group effects may leave it no mean or sd.

        Under a log link that gives exp(τ²/2), and τ's posterior has a heavier tail than that.
        """
        if self.needs_noise and self.model.predictors[predictor].parameter:
            return True
        return self.is_logarithmic and predictor == self.predictor

    @property
    def unused(self) -> list[str]:
        """The labels of the terms that it does not depend on."""
        return [
            each.named(label)
            for each in (() if self.needs_noise else self.model.predictors)
            if each.parameter != (self.parameter or "")
            for label in each.design.labels
        ]

    def of(self, predictors: Array) -> Array:
        """Map predictors (K, ...) to the mean or the link, of shape (classes or 1, ...)."""
        if not self.is_linked:
            assert self.hyperparameters is not None
            assert self.table is not None
            family, precision = self.model.family, self.model.response.precisions(self.table)
            precision = precision.reshape(-1, *[1] * (predictors.ndim - 2))
            given = family.unpack(predictors, self.hyperparameters)
            return family.mean(*given, precision if family.is_continuous else 1.0)[None]
        if self.classes is None:
            return self.link.inverse(predictors[self.predictor])[None]
        if self.kind == "link":
            return np.concatenate([np.zeros_like(predictors[:1]), predictors])
        return self.model.family.inverse_link(predictors)

    def slope(self, eta: Array) -> Array:
        """Return the size of its derivative in its only predictor."""
        if self.is_linked:
            return self.link.slope(eta)
        step = _DIFFERENCE * self.model.predictors[0].spread
        return abs(self.of(eta[None] + step) - self.of(eta[None] - step))[0] / (2 * step)

    def moved(self, values: Array, start: Array, end: Array) -> Array:
        """Apply the change that takes `start` to `end`, on a scale that keeps values in range."""
        is_simplex = self.classes is not None and self.kind != "link"
        link = LINKS["log"] if is_simplex else self.link
        with np.errstate(divide="ignore", invalid="ignore"):
            step = np.nan_to_num(link.forward(end) - link.forward(start), posinf=0, neginf=0)
            result = link.inverse(link.forward(values) + step)
        result = np.where(np.isnan(result), values, result)  # A mean of ones may round above 1.
        return result / result.sum(axis=0) if is_simplex else result
