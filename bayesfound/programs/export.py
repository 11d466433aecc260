"""The draws of a user's program in ArviZ's layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from bayesfound.base.arrays import Array
from bayesfound.programs.bound import Bound, Samples, counted_values, likelihood_of, values_of
from bayesfound.results.fits.export import on_demand

_SAMPLE = ("chain", "draw")


def to_tree(
    bound: Bound,
    shown: Samples,
    flat: Samples,
    unmasked: Samples,
    seed: int,
    statistics: Samples,
    log_prior: Array | None,
) -> xr.DataTree:
    shape = next(iter(shown.values())).shape[:2]
    coords = {name: np.arange(size) for name, size in zip(_SAMPLE, shape, strict=True)}

    def by_draw(arrays: Samples) -> xr.Dataset:
        variables = {
            name: ((*_SAMPLE, *(f"{name}_dim_{i}" for i in range(own.ndim - 2))), own.copy())
            for name, own in arrays.items()
        }
        found = xr.Dataset(variables)
        return found.assign_coords({name: np.arange(size) for name, size in found.sizes.items()})

    def read(function: Callable[..., Any], kept: Array, picked: Array, rows: Array) -> Array:
        blocks = (block[:, picked] for block in bound.by_rows(function, flat, seed, kept[rows]))
        return np.vstack([np.empty((0, len(picked))), *blocks])

    groups, observed = {"posterior": by_draw(shown)}, bound.observations(flat)
    if statistics:
        groups["sample_stats"] = by_draw(statistics)
    if log_prior is not None:
        groups["log_prior"] = by_draw({"priors": log_prior})
    data, likelihoods, copies, positions = {}, {}, {}, {}
    for name, values in observed.items():
        # ArviZ would take a masked term for an observation, so only the others' positions appear.
        counts, row = unmasked[name], f"{name}_row"
        term = row if len(counts) == len(values) else f"{name}_term"
        terms = positions[term] = np.flatnonzero(counts)
        rows = positions[row] = counted_values(counts, len(values))
        data[name] = row, values[rows]
        scores = partial(read, likelihood_of(name), terms)
        likelihoods[name] = on_demand(scores, (*shape, len(terms)), term)
        if bound.can_simulate:
            copies[name] = on_demand(partial(read, values_of(name), rows), (*shape, len(rows)), row)
    named: dict[str, Any] = {
        "observed_data": data,
        "log_likelihood": likelihoods,
        "posterior_predictive": copies,
    }
    for group, variables in named.items():
        if variables:
            found = xr.Dataset(variables, None if variables is data else coords)
            groups[group] = found.assign_coords(
                {d: v for d, v in positions.items() if d in found.dims}
            )
    return xr.DataTree.from_dict(groups)
