"""The array types that signatures use."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type AnyArray = Any
"""A NumPy array, or a JAX array or tracer."""


def namespace(*values: Any) -> Any:
    """Return jax.numpy if any value is JAX's, else NumPy, so that one formula serves both."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np
