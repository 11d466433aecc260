"""Draws as xarray objects, in ArviZ's layout.

Variable names are fixed and the data's names are coordinates, since netCDF forbids some
characters in the former.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.data.table import Withheld
from bayesfound.inference.samplers.draws import Draws
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.program import RESPONSE_SITE
from bayesfound.results.fits.observations import Observations
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock, Rows

_SAMPLE = ("chain", "draw")
_LOADED_VALUES = 2**22  # A larger variable is computed only where it is read.


def predicted_draws(mixture: Mixture, draws: Draws, rows: Rows, quantity: Quantity) -> xr.DataArray:
    """Return a quantity in each row, by the chains of the `draws` that make up `mixture`."""
    keys, classes = rows.noise_keys if quantity.kind == "observation" else None, quantity.classes
    width = len(mixture) * (1 if classes is None or keys is not None else len(classes))
    limits.check_array(
        len(rows.table) * width, "These draws", "Ask for fewer rows, or use predict()."
    )

    def draw(block: RowBlock) -> Array:
        if keys is not None:
            return mixture.observations(block, keys[block.positions])
        return mixture.outcomes(block, quantity).swapaxes(0, 1).reshape(-1, width)

    values = rows.map(draw, width, len(mixture), is_joint=True)
    return _labelled(values, draws, rows.table.index, classes).rename(quantity.kind)


def _labelled(
    values: Array, draws: Draws, index: pd.Index, classes: pd.Index | None
) -> xr.DataArray:
    """Label values of shape (rows, chains × draws), or with that many for each class."""
    shape = draws.hyperparameters.shape[:2]
    coords = {**_sample_coords(draws), "row": index.to_flat_index().to_numpy()}
    if classes is not None and values.shape[1] > shape[0] * shape[1]:
        by_class = values.reshape(len(index), len(classes), *shape).transpose(2, 3, 0, 1)
        return xr.DataArray(
            by_class, coords | {"class": classes.to_numpy()}, (*_SAMPLE, "row", "class")
        )
    if classes is not None:
        labels = classes.to_numpy()[np.nan_to_num(values).astype(int)]
        values = np.where(np.isnan(values), np.nan, labels) if np.isnan(values).any() else labels
    return xr.DataArray(values.T.reshape(*shape, len(index)), coords, (*_SAMPLE, "row"))


def _vectors(model: LatentModel, draws: Draws) -> Iterator[tuple[str, str, Sequence[str], Array]]:
    """Yield each vector of parameters that vary: its name, dimension, labels and draws."""
    varies = model.coef.affine_map[1].any(axis=1)
    yield "coef", "coefficient", model.coef.names[varies], model.coef(draws.latent)[..., varies]

    yield (
        "cut",
        "threshold",
        [x[4:-1] for x in model.family.threshold_names],
        model.thresholds(draws.latent, draws.hyperparameters),
    )

    shown = model.shown(draws.hyperparameters)
    for kind in dict.fromkeys(hyper.kind for hyper in model.hyperparameters if hyper.kind):
        own = [
            i
            for i, hyper in enumerate(model.hyperparameters)
            if hyper.kind == kind and hyper.is_learned
        ]
        dimension = "term" if kind == "tau" else f"{kind}_term"
        yield kind, dimension, [model.hyperparameters[i].label for i in own], shown[..., own]

    labels, values = [], []
    for predictor, layout, run in model.parts:
        entries = predictor.basis_entries(layout)
        labels += list(entries.index)
        values.append(layout.shift[entries] + draws.latent[..., run] @ layout.mixing[entries].T)
    yield "basis", "column", labels, np.concatenate(values, axis=-1)

    for names in dict.fromkeys(each.term.arviz_names for each in model.indexed):
        labels, values = [], []
        for each in (each for each in model.indexed if each.term.arviz_names == names):
            named = map(model.predictors[each.predictor].named, each.term.effect_labels)
            labels += [f"{name}[{level}]" for name in named for level in each.term.levels]
            values.append(each.shown(draws.latent).reshape(*draws.latent.shape[:2], -1))
        yield *names, labels, np.concatenate(values, axis=-1)


def parameter_groups(model: LatentModel, draws: Draws) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the parameters that vary, and those that are fixed."""
    base, varies = model.coef.affine_map[0], model.coef.affine_map[1].any(axis=1)
    varying = xr.Dataset(coords=_sample_coords(draws))
    for name, dimension, labels, values in _vectors(model, draws):
        if len(labels):
            varying[name] = xr.DataArray(values, {dimension: list(labels)}, (*_SAMPLE, dimension))
    fixed = xr.Dataset()
    for i, name in enumerate(parameter.name for parameter in model.family.free):
        if model.hyperparameters[i].is_learned:
            varying[name] = _SAMPLE, draws.hyperparameters[..., i].copy()
        else:
            fixed[name] = draws.hyperparameters[0, 0, i]
    if not varies.all():
        fixed["coef"] = xr.DataArray(
            base[~varies], {"coefficient": list(model.coef.names[~varies])}
        )
    return varying, fixed


def plain_groups(model: LatentModel, draws: Draws, has_rows: bool) -> dict[str, xr.Dataset]:
    """Return the groups that hold no value for each draw and row."""
    varying, fixed = parameter_groups(model, draws)
    varying.attrs.update(
        inference_library="bayesfound", engine=draws.engine, formula="; ".join(model.formulas)
    )
    groups = {"prior" if draws.engine == "prior" else "posterior": varying}
    if has_rows:
        observed = model.response.observed(model.rows).copy()
        groups["observed_data"] = xr.Dataset({RESPONSE_SITE: ("row", observed)})
    if draws.statistics:
        statistics = {key: (_SAMPLE, values.copy()) for key, values in draws.statistics.items()}
        groups["sample_stats"] = xr.Dataset(statistics, _sample_coords(draws))
    return groups | ({"constant_data": fixed} if fixed else {})


def to_tree(draws: Draws, mixture: Mixture, log_prior: Array | None) -> xr.DataTree:
    model, groups = mixture.model, plain_groups(mixture.model, draws, has_rows=False)
    if log_prior is not None:
        groups["log_prior"] = xr.Dataset({"priors": (_SAMPLE, log_prior)}, _sample_coords(draws))
    if isinstance(model.rows, Withheld):
        return xr.DataTree.from_dict(groups)
    observations = Observations.of(model.response, model.rows)
    table = model.rows.take(observations.rows) if model.response.freq_weights else model.rows
    rows, row_coords = Rows(model, table), {"row": observations.labels.to_numpy()}

    def pointwise(function: Callable[[RowBlock], Array]) -> xr.Dataset:
        def read(picked: Array, positions: Array) -> Array:
            return rows.map(lambda b: function(b)[:, picked], picked.size, len(mixture), positions)

        variable = on_demand(read, (*draws.hyperparameters.shape[:2], len(table)), "row")
        return xr.Dataset({RESPONSE_SITE: variable}, _sample_coords(draws) | row_coords)

    name, observed = next(iter(groups)), model.response.observed(table).copy()
    groups[f"{name}_predictive"] = pointwise(partial(_replicate, mixture, rows.noise_keys))
    groups["observed_data"] = xr.Dataset({RESPONSE_SITE: ("row", observed)}, row_coords)
    if name == "posterior" and model.family.is_normalised:
        groups["log_likelihood"] = pointwise(partial(_log_likelihood, mixture, observations.shares))
    return xr.DataTree.from_dict(groups)


def _sample_coords(draws: Draws) -> dict[str, Any]:
    return {
        name: np.arange(size)
        for name, size in zip(_SAMPLE, draws.hyperparameters.shape, strict=False)
    }


def _replicate(mixture: Mixture, keys: Array, block: RowBlock) -> Array:
    return mixture.observations(block, keys[block.positions])


def _log_likelihood(mixture: Mixture, shares: Array, block: RowBlock) -> Array:
    return shares[block.positions, None] * mixture.log_likelihood(block)


def on_demand(
    read: Callable[[Array, Array], Array], shape: tuple[int, ...], dimension: str
) -> xr.Variable:
    """Return a (chain, draw, row) variable that, if large, computes only the part that is read.

    `read` maps the positions of some draws and rows to values of shape (rows, draws).
    """
    lazy = indexing.MemoryCachedArray(indexing.LazilyIndexedArray(_Pointwise(read, shape)))
    variable = xr.Variable((*_SAMPLE, dimension), lazy)
    return variable.load() if variable.size <= _LOADED_VALUES else variable


class _Pointwise(BackendArray):
    def __init__(self, read: Callable[[Array, Array], Array], shape: tuple[int, ...]) -> None:
        self._function, self.shape, self.dtype = read, shape, np.dtype(float)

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
        values = self._function(picked, rows.ravel())
        return values.T.reshape(chains.shape + draws.shape + rows.shape)
