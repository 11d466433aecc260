"""The contract of a component whose rows each see a few of its many effects.

It has q effects for each of G levels, effect by effect. A row sees the effects of one level.
Hyperparameters and effects lie on the last axis, in NumPy or JAX, and leading axes are draws.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.data.table import Table
from bayesfound.priors.choices import PriorChoices
from bayesfound.priors.gaussian import GaussianPrior
from bayesfound.priors.hyperparameters import Hyperparameter
from bayesfound.terms.base import Component


class Setting(NamedTuple):
    """What a component needs of its predictor, to give its hyperparameters their priors."""

    choices: PriorChoices
    spread: float
    named: Callable[[str], str]
    mean: Callable[[Callable[[Table], Array]], Array]  # Over the training rows, weighted.


class NewEffects(NamedTuple):
    """Each row's contribution given the fitted effects: N(Σ weights·effects[places], variances)."""

    places: Array  # (rows, m)
    weights: AnyArray  # (..., rows, m)
    variances: AnyArray  # (..., rows)


class IndexedTerm(Component):
    # ArviZ's variable for its effects, and that variable's dimension.
    arviz_names: ClassVar[tuple[str, str]]

    @property
    @abstractmethod
    def factor(self) -> str:
        """The name of its levels. Components that share it are eliminated together."""

    @property
    @abstractmethod
    def levels(self) -> list[str]: ...

    @property
    @abstractmethod
    def effect_labels(self) -> list[str]: ...

    @abstractmethod
    def prior_names(self) -> dict[str, str]:
        """Return every name that can take a prior, with what it stands for."""

    @abstractmethod
    def specified(self, setting: Setting) -> tuple[Self, list[Hyperparameter]]:
        """Return it in the parameterisation that suits the priors, and its hyperparameters."""

    @property
    @abstractmethod
    def prior(self) -> GaussianPrior: ...

    @property
    def prior_note(self) -> str:
        """What the prior of a hyperparameter is of, if that is not what a summary shows."""
        return ""

    @property
    def to_data(self) -> Array:
        """The matrix that takes one level's effects to those that are shown."""
        return np.eye(len(self.effect_labels))

    @abstractmethod
    def codes(self, table: Table) -> Array:
        """Return each row's level, or −1 for one that training did not have."""

    def values(self, table: Table) -> Array:
        """Return what each effect multiplies, shape (rows, q)."""
        return np.ones((len(table), 1))

    @abstractmethod
    def conditional(self, table: Table, hyperparameters: AnyArray) -> NewEffects:
        """Return the distribution of the rows' contributions, if their levels are new."""

    @abstractmethod
    def keys(self, table: Table) -> Array:
        """Return a number for each row's level, known or not."""

    @abstractmethod
    def innovations(self, table: Table, hyperparameters: AnyArray, normals: AnyArray) -> AnyArray:
        """Return a joint draw of those contributions less their means, shape (..., rows).

        `normals` has shape (..., q, rows), and is the same for rows with the same key.
        """

    @abstractmethod
    def independent_sets(self, table: Table) -> Array:
        """Return a number for each training row. Rows whose numbers differ share no effects.

        Their effects are independent under the prior, too.
        """

    @abstractmethod
    def within(self, sets: Array) -> tuple[Array, GaussianPrior]:
        """Return the places of some `independent_sets`' effects, and their prior."""

    def design(self, table: Table) -> tuple[Array, Array]:
        """Return places and weights, both of shape (rows, q). A new level's weights are 0."""
        (effects, levels), codes = self.prior.shape, self.codes(table)[:, None]
        return levels * np.arange(effects) + np.maximum(codes, 0), self.values(table) * (codes >= 0)

    def is_noise(self, observations: float) -> bool:
        """Whether it gives each observation an independent effect."""
        return False

    def require_clear(self, table: Table) -> None:
        """Refuse a new label that could as well be a known level's, typed another way."""


def new_contributions(
    term: IndexedTerm, table: Table, effects: AnyArray, hyperparameters: AnyArray, normals: AnyArray
) -> AnyArray:
    """Draw the contributions of rows whose levels are new, shape (..., rows)."""
    places, weights, _ = term.conditional(table, hyperparameters)
    mean = (weights * effects[..., places]).sum(axis=-1)
    return mean + term.innovations(table, hyperparameters, normals)
