"""`Model`: the front that ties the layers together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import (
    BayesfoundError,
    chosen_seed,
    require_choice,
    require_integer,
    require_share,
    warn,
)
from bayesfound.base.runtime import computing
from bayesfound.data.table import Table
from bayesfound.families import get_family
from bayesfound.families.base import Family
from bayesfound.families.known_errors import with_known_errors
from bayesfound.inference.laplace.propriety import require_proper_prior
from bayesfound.inference.map import find_map
from bayesfound.inference.preparation import Prepared
from bayesfound.inference.samplers.nuts import run_prior
from bayesfound.inference.samplers.sampling import ENGINES, Run, sample_posterior
from bayesfound.model.assembly import assemble
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.program import run_program
from bayesfound.priors.choices import flat_names
from bayesfound.results.fits.map_fit import MapFit
from bayesfound.results.fits.posterior import Posterior, PriorDraws
from bayesfound.results.fits.printing import describe_model
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock, Rows
from bayesfound.terms.dictionary import networks_in


class Model:
    """A regression model and its data. Knots, levels and scalings are learned once, here.

    Parameters
    ----------
    formula
        Such as ``"y ~ x + s(z) + (1|g)"``, or a list with further formulas for the family's other
        parameters, such as ``["y ~ s(x)", "sigma ~ s(x)"]``.
    data
        A pandas, polars, Arrow or Dask table, a dict of arrays, or the path (or `File`) of a
        text, Parquet, Feather, Excel, Stata, SPSS or SAS file. Dask's partitions and large files
        are read a block at a time.
    family, link
        The response's distribution, and the link to its mean.
    priors
        ``"flat"``, or a dict from a term or parameter (``"*"`` for the rest) to a NumPyro
        distribution, ``"flat"``, ``"jeffreys"`` or a number that fixes it, in the data's units.
    trials
        The column with each row's number of trials, for the binomial family.
    event
        The outcome whose probability the bernoulli family models; by default True, 1, or the
        later of two labels in sorted order.
    freq_weights
        The column that says how many identical observations each row stands for.
    var_weights
        The column w for which a row's variance is divided by w.
    se
        The column of Gaussian rows' known standard errors: a row's variance is then se² + σ².
    missing
        ``"drop"`` leaves out rows with a missing value and says so; ``"error"`` refuses them.
    progress
        Whether work that takes over two seconds shows a bar on standard error.
    """

    __slots__ = ("_prepared",)

    def __init__(
        self,
        formula: str | Sequence[str],
        data: object,
        *,
        family: str | Family = "gaussian",
        link: str | None = None,
        priors: Any = None,
        trials: str | None = None,
        event: object = None,
        freq_weights: str | None = None,
        var_weights: str | None = None,
        se: str | None = None,
        missing: str = "drop",
        progress: bool = True,
    ) -> None:
        require_choice("missing", missing, ("drop", "error"))
        distribution = get_family(family, link, trials is not None)
        if se is not None:
            distribution, priors = with_known_errors(distribution, priors)
        formulas: Sequence[Any] = formula if isinstance(formula, list | tuple) else [formula]
        if not formulas or not all(isinstance(text, str) for text in formulas):
            raise BayesfoundError(
                "The formula must be a string, such as 'y ~ x + s(z)', or a list of them, and come "
                "before the data."
            )
        with computing(0, progress):
            columns = trials, freq_weights, var_weights
            assembled = assemble(
                formulas, data, distribution, columns, event, missing, flat_names(priors), se
            )
        priors = dict(priors) if isinstance(priors, Mapping) else priors
        self._prepared = Prepared(assembled, priors, progress)
        for note in self._prepared.outline.notes:
            warn(note)

    @property
    def _model(self) -> LatentModel:
        return self._prepared.model

    @property
    def _rows(self) -> Table:
        """The training rows, in the internal form."""
        return self._prepared.outline.rows

    def design(self, data: object = None, parameter: str | None = None) -> pd.DataFrame:
        """Return the design matrix: a column for each of `coef`, then the smooths' columns.

        Group effects and networks have no columns. `parameter` picks a further formula's matrix.
        """
        model, quantity = self._model, Quantity(self._model, "link", parameter)
        predictor, layout, _ = model.parts[quantity.predictor]
        rows = Rows.read(model, data, [*quantity.unused, *(term.label for term in model.indexed)])
        entries = replace(predictor, label=None).basis_entries(layout)
        for network in networks_in(predictor.design.terms):
            entries = entries[~entries.index.str.contains(f"{network.label}.", regex=False)]
        named, basis = predictor.coef_columns, layout.embedding[:, entries]
        names = [
            *(predictor.named(n) if parameter else n for n in predictor.coef_names),
            *entries.index,
        ]
        limits.check_array(len(rows.table) * len(names), "The design matrix", "Pass fewer rows.")

        def columns(block: RowBlock) -> Array:
            own = predictor.design.columns(block.table)
            return np.hstack([own[:, named] + predictor.design.origin[named], own @ basis])

        return pd.DataFrame(rows.map(columns, len(names)), rows.table.index, names, copy=False)

    def program(self, data: object = None) -> None:
        """Run the model as a NumPyro program.

        With no argument it conditions on the training rows, as `MCMC` needs. With a table it
        generates the sites ``"mean"`` and ``"y"`` for those rows, as `Predictive` needs.
        The sites ``"coef"`` and ``"sigma"`` are in the data's units.
        """
        table = None if data is None else Rows.read(self._model, data, noise=True).table
        run_program(self._model, table)

    def map(self, *, progress: bool = True) -> MapFit:
        """Return the mode: least squares under flat priors, and REML for a learned smooth."""
        model, initial = self._prepared.outline, self._prepared.mode_start
        with computing(model.latent.dense_size, progress):
            return MapFit(find_map(model, initial))

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        *,
        seed: int | None = None,
        engine: str = "auto",
        warmup: int = 1000,
        target_accept: float | None = None,
        progress: bool = True,
    ) -> Posterior:
        """Draw from the posterior, and warn if the draws cannot be trusted.

        Parameters
        ----------
        draws
            How many to keep from each chain.
        engine
            ``"auto"`` runs the collapsed or the whitened engine, whichever suits, and NUTS if
            neither does or it mixes badly. An engine's own name runs just that one.
        warmup, target_accept
            NUTS's adaptation steps and acceptance rate. That is 0.9, and higher in further runs if
            that diverged; with a network it is 0.99.
        progress
            Whether work that takes over two seconds shows a bar on standard error.
        """
        require_choice("engine", engine, ENGINES)
        draws, chains, seed = self._check_run(draws, chains, seed)
        warmup = require_integer("warmup", warmup, 0)
        if target_accept is not None:
            target_accept = require_share("target_accept", target_accept)
        model, initial = self._prepared.with_start
        run = Run(chains, engine, warmup, target_accept, np.random.default_rng(seed))
        with computing(model.latent.dense_size, progress):
            result, mixing, notes = sample_posterior(model, initial, draws, run)
        posterior = Posterior(model, result, seed, mixing, notes)
        if notes or posterior.problems:
            warn(" ".join([*notes, posterior.verdict]))
        return posterior

    def sample_prior(
        self, draws: int = 1000, chains: int = 4, *, seed: int | None = None
    ) -> PriorDraws:
        """Draw from the prior, which must be proper."""
        draws, chains, seed = self._check_run(draws, chains, seed)
        require_proper_prior(self._model, "drawing from it")
        with computing(self._model.latent.dense_size):
            result = run_prior(self._model, draws, chains, np.random.default_rng(seed))
        return PriorDraws(self._model, result, seed)

    def __repr__(self) -> str:
        return describe_model(self._prepared.outline)

    def _check_run(self, draws: object, chains: object, seed: object) -> tuple[int, int, int]:
        draws = require_integer("draws", draws, 1)
        chains = require_integer("chains", chains, 1, limits.CHAINS)
        values = draws * chains * (self._model.latent.size + len(self._model.hyperparameters))
        limits.check_array(values, "The draws", "Take fewer.")
        return draws, chains, chosen_seed(seed)
