"""Draws as xarray objects, in ArviZ's layout.

Variable names are fixed and the data's names are coordinates, since netCDF forbids some
characters in the former.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from bayesfound import limits
from bayesfound.arrays import Array
from bayesfound.fits.observations import Observations
from bayesfound.inference.draws import Draws
from bayesfound.predictive.mixture import Mixture
from bayesfound.predictive.rows import RowBlock, Rows
from bayesfound.program import RESPONSE_SITE
from bayesfound.spec import Spec

_SAMPLE = ("chain", "draw")
_LOADED_VALUES = 2**22


def labelled_draws(values: Array, draws: Draws, index: pd.Index) -> xr.DataArray:
    """Label values of shape (rows, chains × draws)."""
    shaped = values.T.reshape(*draws.scales.shape[:2], len(index))
    coords = {**_sample_coords(draws), "row": index.to_flat_index().to_numpy()}
    return xr.DataArray(shaped, coords, (*_SAMPLE, "row"))


def parameter_groups(spec: Spec, draws: Draws) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the parameters that vary, and those that are fixed."""
    layout, first = spec.layout, len(spec.family.parameters)
    base, matrix = spec.coef_map
    varies = matrix.any(axis=1)
    entries = spec.basis_entries
    learned = [i for i, scale in enumerate(spec.scales) if scale.is_learned]
    taus = [i for i in learned if i >= first]
    vectors = {
        "coef": (
            "coefficient",
            spec.coef_names[varies],
            base[varies] + draws.latent @ matrix[varies].T,
        ),
        "tau": ("term", [layout.penalised[i - first].label for i in taus], draws.scales[..., taus]),
        "basis": (
            "column",
            entries.index,
            layout.shift[entries] + draws.latent @ layout.mixing[entries].T,
        ),
    }
    varying = xr.Dataset(coords=_sample_coords(draws))
    for name, (dimension, labels, values) in vectors.items():
        if len(labels):
            varying[name] = xr.DataArray(values, {dimension: list(labels)}, (*_SAMPLE, dimension))
    fixed = xr.Dataset()
    for i, name in enumerate(spec.family.parameters):
        if i in learned:
            varying[name] = _SAMPLE, draws.scales[..., i].copy()
        else:
            fixed[name] = draws.scales[0, 0, i]
    if not varies.all():
        fixed["coef"] = xr.DataArray(base[~varies], {"coefficient": list(spec.coef_names[~varies])})
    return varying, fixed


def to_tree(draws: Draws, mixture: Mixture, seed: int) -> xr.DataTree:
    spec, observations = mixture.spec, Observations.of(mixture.spec)
    table = spec.rows.take(observations.rows) if spec.design.freq_weights else spec.rows
    rows, row_coords = Rows(spec, table), {"row": observations.labels.to_numpy()}

    def pointwise(function: Callable[[RowBlock], Array]) -> xr.Dataset:
        array = _Pointwise(rows, function, draws.scales.shape[:2])
        lazy = indexing.MemoryCachedArray(indexing.LazilyIndexedArray(array))
        variable = xr.Variable((*_SAMPLE, "row"), lazy)
        group = xr.Dataset({RESPONSE_SITE: variable}, _sample_coords(draws) | row_coords)
        return group.load() if variable.size <= _LOADED_VALUES else group

    name = "prior" if draws.engine == "prior" else "posterior"
    varying, fixed = parameter_groups(spec, draws)
    observed = spec.design.observed(table).copy()
    groups = {
        name: varying,
        f"{name}_predictive": pointwise(partial(_replicate, mixture, rows.noise_keys, seed)),
        "observed_data": xr.Dataset({RESPONSE_SITE: ("row", observed)}, row_coords),
    }
    if name == "posterior":
        groups["log_likelihood"] = pointwise(partial(_log_likelihood, mixture, observations.shares))
    if draws.statistics:
        statistics = {key: (_SAMPLE, values.copy()) for key, values in draws.statistics.items()}
        groups["sample_stats"] = xr.Dataset(statistics, _sample_coords(draws))
    if fixed:
        groups["constant_data"] = fixed
    varying.attrs.update(
        inference_library="bayesfound",
        engine=draws.engine,
        formula=spec.design.formula,
    )
    return xr.DataTree.from_dict(groups)


def _sample_coords(draws: Draws) -> dict[str, Any]:
    return {name: np.arange(size) for name, size in zip(_SAMPLE, draws.scales.shape, strict=False)}


def _replicate(mixture: Mixture, keys: Array, seed: int, block: RowBlock) -> Array:
    return mixture.observations(block, keys[block.positions], seed)


def _log_likelihood(mixture: Mixture, shares: Array, block: RowBlock) -> Array:
    return shares[block.positions, None] * mixture.log_likelihood(block)


class _Pointwise(BackendArray):
    """A (chain, draw, row) array that computes the part that is read, as a file would load it."""

    def __init__(
        self, rows: Rows, function: Callable[[RowBlock], Array], sample_shape: tuple[int, ...]
    ) -> None:
        self._rows, self._function = rows, function
        self.shape, self.dtype = (*sample_shape, len(rows.table)), np.dtype(float)

    def __getitem__(self, key: Any) -> Array:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: tuple[Any, ...]) -> Array:
        chains, draws, rows = (np.arange(n)[k] for n, k in zip(self.shape, key, strict=True))
        picked = np.add.outer(chains * self.shape[1], draws).ravel()
        limits.check_array(
            picked.size * rows.size,
            "This many draws of this many rows",
            "Select a part first, as in tree.isel(draw=slice(50)), or use the fit's own loo().",
        )
        total = self.shape[0] * self.shape[1]
        values = self._rows.map(
            lambda b: self._function(b)[:, picked], picked.size, total, rows.ravel()
        )
        return values.T.reshape(chains.shape + draws.shape + rows.shape)
