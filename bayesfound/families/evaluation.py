"""A function of a family's distribution at each entry of some NumPy arrays.

The entries go to compiled code in blocks of one size, so only a new family compiles.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import padded, slices

_BLOCK = 4096


def on_arrays(
    function: Callable[[Distribution, AnyArray], AnyArray],
    family: Any,
    eta: Array,
    values: Mapping[str, Array],
    precision: AnyArray,
    extra: AnyArray,
) -> Array:
    """Return ``function(distribution, extra)``. Its own axes come before the broadcast ones."""
    arrays = np.broadcast_arrays(eta, precision, extra, *values.values())
    flat = np.stack(arrays, axis=-1, dtype=float).reshape(-1, len(arrays))
    with jax.enable_x64(True):
        pending = [
            _kernel(function, family, tuple(values), padded(flat[part], _BLOCK))
            for part in slices(len(flat), _BLOCK)
        ]
    found = np.concatenate([np.asarray(each) for each in pending], axis=-1)[..., : len(flat)]
    return found.reshape(*found.shape[:-1], *arrays[0].shape)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _kernel(function: Any, family: Any, names: tuple[str, ...], block: AnyArray) -> AnyArray:
    def entry(own: AnyArray) -> AnyArray:
        values = {name: own[i] for i, name in enumerate(names, 3)}
        return function(family.distribution(own[0], values, own[1]), own[2])

    return jax.vmap(entry, out_axes=-1)(block)
