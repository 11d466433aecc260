"""The contract that every family meets."""

from collections.abc import Mapping
from typing import Protocol

from numpyro.distributions import Distribution

from bayesfound.arrays import AnyArray


class Family(Protocol):
    """How a response depends on its linear predictor.

    Instances are hashable, because compiled kernels take them as static arguments.
    """

    @property
    def name(self) -> str: ...

    @property
    def link(self) -> str: ...

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of its own positive parameters, the noise scale first."""

    def mean(self, predictor: AnyArray) -> AnyArray:
        """Apply the inverse link, in NumPy or in JAX."""

    def distribution(
        self, predictor: AnyArray, parameters: Mapping[str, AnyArray], precision: AnyArray
    ) -> Distribution:
        """Return the response's distribution. `precision` holds the variance weights."""
