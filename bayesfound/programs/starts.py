"""Where a user's program starts, with the cause named if it cannot."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, init_to_median
from numpyro.infer.util import constrain_fn

from bayesfound.base.arrays import AnyArray
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.interrupts import interruptible
from bayesfound.programs.bound import Bound
from bayesfound.programs.described import MEDIAN

_MEDIAN_DRAWS = 101


def at_median(site: dict[str, Any]) -> AnyArray:
    """Start a site at its prior's median. Student's t would take seconds to compile draws for."""
    if site["type"] == "sample" and MEDIAN in site["infer"]:
        return jnp.full(site["fn"].shape(), site["infer"][MEDIAN], float)
    return init_to_median(site, num_samples=_MEDIAN_DRAWS)


@interruptible
def initial_states(bound: Bound, kernel: NUTS, keys: AnyArray, warmup: int) -> list[Any]:
    begin = jax.jit(lambda key: kernel.init(key, warmup, None, (), {}))
    states = [begin(key) for key in keys]
    for state in states:
        if not all(
            np.isfinite(x).all() for x in jax.tree.leaves((state.potential_energy, state.z_grad))
        ):
            raise BayesfoundError(
                f"{bound.name} has no finite density where it starts{_culprits(bound, state.z)}. "
                "Check the data for missing values and for values outside the distribution's "
                "support, or give sample() an init_strategy."
            )
    return states


def _culprits(bound: Bound, position: dict[str, Any]) -> str:
    @jax.jit
    def finite(free: dict[str, Any]) -> dict[str, Any]:
        densities = bound.densities(constrain_fn(bound, (), {}, free))
        return {name: jnp.isfinite(own).all() for name, own in densities.items()}

    names = [name for name, is_finite in finite(position).items() if not is_finite]
    return f", at {listing(names)}" if names else ""
