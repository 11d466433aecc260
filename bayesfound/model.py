"""`Model`: the front that ties the layers together."""

import secrets
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import pandas as pd

from bayesfound import limits
from bayesfound.arrays import Array
from bayesfound.assembly import learn_design
from bayesfound.errors import BayesfoundError, require_choice, require_integer, warn
from bayesfound.families import get_family
from bayesfound.fits.map_fit import MapFit
from bayesfound.fits.posterior import Posterior, PriorDraws
from bayesfound.fits.printing import describe_model
from bayesfound.inference.map import find_map
from bayesfound.inference.nuts import run_prior
from bayesfound.inference.propriety import require_proper_prior
from bayesfound.inference.sampling import ENGINES, sample_posterior
from bayesfound.numerics.runtime import computing
from bayesfound.predictive.rows import RowBlock, Rows
from bayesfound.program import run_program
from bayesfound.spec import Spec, build_spec


class Model:
    """A regression model and its data. Knots, levels and scalings are learned once, here.

    Parameters
    ----------
    formula
        Such as ``"y ~ x + s(z)"``.
    data
        A pandas, polars or Arrow table, a dict of arrays, or a CSV, TSV, Parquet or xlsx file's
        path (or a `File`).
    family, link
        The response's distribution, and the link to its mean.
    priors
        ``"flat"``, or a dict from a term or parameter (``"*"`` for the rest) to a NumPyro
        distribution, ``"flat"``, ``"jeffreys"`` or a number that fixes it, in the data's units.
    trials, event
        For families of successes and classes. The Gaussian family takes neither.
    freq_weights
        The column that says how many identical observations each row stands for.
    var_weights
        The column w for which a row's noise variance is σ²/w.
    missing
        ``"drop"`` leaves out rows with a missing value and says so; ``"error"`` refuses them.
    """

    __slots__ = ("_spec",)

    def __init__(
        self,
        formula: str | Sequence[str],
        data: object,
        *,
        family: str = "gaussian",
        link: str | None = None,
        priors: str | Mapping[str, object] | None = None,
        trials: str | None = None,
        event: object = None,
        freq_weights: str | None = None,
        var_weights: str | None = None,
        missing: str = "drop",
    ) -> None:
        require_choice("missing", missing, ("drop", "error"))
        distribution = get_family(family, link)
        if trials is not None or event is not None:
            raise BayesfoundError(
                f"The {distribution.name} family takes no trials or event. Remove it."
            )
        if isinstance(formula, list | tuple) and len(formula) == 1:
            (formula,) = formula
        if not isinstance(formula, str):
            raise BayesfoundError(
                "The formula must be one string, such as 'y ~ x + s(z)', and come before the data. "
                "A formula for a second parameter is not available."
            )
        with computing(0):
            design, rows, notes = learn_design(formula, data, freq_weights, var_weights, missing)
        with computing(design.width):
            self._spec = build_spec(design, rows, distribution, priors, notes)
        for note in self._spec.notes:
            warn(note)

    @property
    def spec(self) -> Spec:
        """The frozen internal description. Its fields may change between releases."""
        return self._spec

    def design(self, data: object = None) -> pd.DataFrame:
        """Return the design matrix: a column for each of `coef`, then the smooths' columns."""
        spec, rows = self._spec, Rows.read(self._spec, data)
        named, basis = spec.coef_columns, spec.layout.embedding[:, spec.basis_entries]
        names = [*spec.coef_names, *spec.basis_entries.index]
        limits.check_array(len(rows.table) * len(names), "The design matrix", "Pass fewer rows.")

        def columns(block: RowBlock) -> Array:
            in_units = block.columns[:, named] + spec.design.origin[named]
            return np.hstack([in_units, block.columns @ basis])

        return pd.DataFrame(rows.map(columns, len(names)), rows.table.index, names, copy=False)

    def program(self, data: object = None) -> None:
        """Run the model as a NumPyro program.

        With no argument it conditions on the training rows, as `MCMC` needs. With a table it
        generates the sites ``"mean"`` and ``"y"`` for those rows, as `Predictive` needs.
        The sites ``"coef"`` and ``"sigma"`` are in the data's units.
        """
        table = None if data is None else Rows.read(self._spec, data, noise=True).table
        run_program(self._spec, table)

    def map(self, *, progress: bool = True) -> MapFit:
        """Return the mode: least squares under flat priors, and REML for a learned smooth."""
        with computing(self._spec.design.width, progress):
            return MapFit(self._spec, find_map(self._spec))

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        *,
        seed: int | None = None,
        engine: str = "auto",
        warmup: int = 1000,
        target_accept: float = 0.9,
        progress: bool = True,
    ) -> Posterior:
        """Draw from the posterior, and warn if the draws cannot be trusted.

        Parameters
        ----------
        draws
            How many to keep from each chain.
        engine
            ``"auto"`` runs the collapsed engine where it applies, and NUTS if not or if it mixes
            badly. ``"collapsed"`` and ``"nuts"`` run just that one.
        warmup, target_accept
            NUTS's adaptation steps and acceptance rate.
        progress
            Whether work that takes over two seconds shows a bar on standard error.
        """
        require_choice("engine", engine, ENGINES)
        draws, chains, seed = self._check_run(draws, chains, seed)
        warmup = require_integer("warmup", warmup, 0)
        if not isinstance(target_accept, Real) or not 0 < target_accept < 1:
            raise BayesfoundError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
        spec, rng = self._spec, np.random.default_rng(seed)
        with computing(spec.design.width, progress):
            result, mixing, notes = sample_posterior(
                spec, draws, chains, engine, warmup, target_accept, rng
            )
        posterior = Posterior(spec, result, seed, mixing, notes)
        if notes or posterior.problems:
            warn(" ".join([*notes, posterior.verdict]))
        return posterior

    def sample_prior(
        self, draws: int = 1000, chains: int = 4, *, seed: int | None = None
    ) -> PriorDraws:
        """Draw from the prior, which must be proper."""
        draws, chains, seed = self._check_run(draws, chains, seed)
        require_proper_prior(self._spec)
        with computing(self._spec.design.width):
            result = run_prior(self._spec, draws, chains, np.random.default_rng(seed))
        return PriorDraws(self._spec, result, seed)

    def __repr__(self) -> str:
        return describe_model(self._spec)

    def _check_run(self, draws: object, chains: object, seed: object) -> tuple[int, int, int]:
        draws, chains = require_integer("draws", draws, 1), require_integer("chains", chains, 1)
        values = draws * chains * (self._spec.design.width + len(self._spec.scales))
        limits.check_array(values, "The draws", "Take fewer.")
        return (
            draws,
            chains,
            secrets.randbits(32) if seed is None else require_integer("seed", seed, 0),
        )
