"""Names for the array types that signatures use."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
AnyArray: TypeAlias = Any
"""A NumPy array, or a JAX array or tracer."""
