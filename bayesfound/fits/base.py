"""What every fit has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesfound import limits
from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError, require_choice, require_integer
from bayesfound.fits.printing import describe_fit
from bayesfound.inference.draws import Draws
from bayesfound.numerics.runtime import computing
from bayesfound.predictive.mixture import Mixture
from bayesfound.predictive.rows import RowBlock, Rows
from bayesfound.spec import Spec

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

SUMMARY_COLUMNS = pd.Index(["estimate", "sd", "lower", "upper"])


class Fit(ABC):
    """The base of `MapFit` and `Posterior`."""

    _draws: Draws
    _edf: Array  # Of each latent coordinate.
    _heading: str
    _latent: Array  # The estimate.
    _remarks: list[str]
    _row_cost: int  # How many numbers it takes to predict one row.
    _scale_draws: Array  # (any, scales)

    def __init__(self, spec: Spec, seed: int) -> None:
        self.spec = spec
        self.seed = seed

    @property
    def coef(self) -> pd.Series:
        """The linear and shrunken coefficients, in the data's units. An aliased one is NaN."""
        base, matrix = self.spec.coef_map
        return pd.Series(base + matrix @ self._latent, self.spec.coef_names, name="coef")

    @property
    def edf(self) -> pd.Series:
        """Effective degrees of freedom by term: its share of the hat matrix's trace."""
        by_label = pd.Series(self._edf).groupby(np.array(self.spec.layout.labels, str)).sum()
        return by_label.reindex(list(self.spec.parts), fill_value=0.0).rename("edf")

    @property
    def lam(self) -> pd.Series:
        """λ of each penalised term, as given or as learned (a posterior's median).

        Passing it back as ``lam=`` gives the same amount of smoothing.
        """
        spec, first = self.spec, len(self.spec.family.parameters)
        lam: dict[str, float | None] = {
            label: part.lam for label, part in spec.parts.items() if part.has_penalty
        }
        scales = self._scale_draws
        for i, block in enumerate(spec.layout.penalised, first):
            if block.lam is None:
                with np.errstate(divide="ignore", invalid="ignore"):
                    lam[block.label] = np.median(block.size * scales[:, 0] / scales[:, i]) ** 2
        return pd.Series(lam, dtype=float, name="lam")

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Return each coefficient's and scale's estimate, sd and central `prob` interval."""
        shown = [i for i, scale in enumerate(self.spec.scales) if scale.prior]
        names = [*self.spec.coef_names, *(self.spec.scales[i].name for i in shown)]
        return self._summary(_check_prob(prob), shown).set_axis(names)

    def predict(
        self,
        data: object = None,
        *,
        kind: str = "mean",
        prob: float = 0.95,
        groups: str = "fitted",
        exclude: str | Iterable[str] = (),
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Return an estimate, sd and central interval for each row, with the rows' index.

        Parameters
        ----------
        data
            A table or a file's path; by default the training rows. A row with a missing value
            gets NaN.
        kind
            ``"mean"``, ``"link"``, or ``"observation"`` for a new response with its noise.
        groups
            How group effects enter. It has no effect on a model without them.
        exclude
            Terms to leave out. Their columns are then not needed.
        seed
            Has no effect where the result needs no new random numbers, as for Gaussian noise.
        """
        rows, prob = self._rows(data, kind, groups, exclude), _check_prob(prob)
        values = rows.map(lambda block: self._predict(block, kind, prob), 4, self._row_cost)
        return pd.DataFrame(values, rows.table.index, SUMMARY_COLUMNS, copy=False)

    def predict_draws(
        self,
        data: object = None,
        *,
        kind: str = "mean",
        groups: str = "fitted",
        exclude: str | Iterable[str] = (),
        seed: int | None = None,
    ) -> "xr.DataArray":
        """Return the draws behind `predict`, with dimensions (chain, draw, row).

        Rows have independent noise, which repeats from call to call unless `seed` changes.
        """
        from bayesfound.fits.export import labelled_draws

        rows, mixture = self._rows(data, kind, groups, exclude), self._mixture
        seed = self.seed if seed is None else require_integer("seed", seed, 0)
        limits.check_array(
            len(rows.table) * len(mixture), "These draws", "Ask for fewer rows, or use predict()."
        )
        keys = rows.noise_keys if kind == "observation" else None

        def draw(block: RowBlock) -> Array:
            if keys is not None:
                return mixture.observations(block, keys[block.positions], seed)
            predictor = mixture.predictor(block)
            return predictor if kind == "link" else self.spec.family.mean(predictor)

        values = rows.map(draw, len(mixture), len(mixture))
        return labelled_draws(values, self._draws, rows.table.index).rename(kind)

    def log_density(self, data: object = None) -> pd.Series:
        """Return the log predictive density of each row's response; NaN if a value is missing."""
        rows = Rows.read(self.spec, data, noise=True, response=True)
        values = rows.map(lambda block: self._log_density(block)[:, None], 1, self._row_cost)
        return pd.Series(values[:, 0], rows.table.index, name="log_density")

    def to_arviz(self) -> "xr.DataTree":
        """Return the draws, sample statistics, data, log likelihood and predictive draws.

        On large data the last two are computed only for the rows that are read.
        """
        from bayesfound.fits.export import to_tree

        return to_tree(self._draws, self._mixture, self.seed)

    def plot(self, terms: str | Iterable[str] | None = None, *, prob: float = 0.95) -> "Figure":
        """Draw each term's contribution with its pointwise band, and return the figure."""
        from bayesfound.report.plots import plot_terms

        return plot_terms(self, terms, _check_prob(prob))

    def contrast(self, columns: Array, prob: float) -> pd.DataFrame:
        """Summarise ``columns @ weights`` for rows of the design's internal columns."""
        block = RowBlock(np.arange(len(columns)), self.spec.rows, columns, np.zeros(len(columns)))
        with computing(self.spec.design.width):
            return pd.DataFrame(self._predict(block, "link", prob), columns=SUMMARY_COLUMNS)

    def __repr__(self) -> str:
        return describe_fit(
            self.spec, self._heading, self.summary(), self.edf, self.lam, self._remarks
        )

    def _rows(self, data: object, kind: str, groups: str, exclude: str | Iterable[str]) -> Rows:
        require_choice("kind", kind, ("mean", "link", "observation"))
        require_choice("groups", groups, ("fitted", "zero", "new"))
        return Rows.read(self.spec, data, exclude, noise=kind == "observation")

    @cached_property
    def _mixture(self) -> Mixture:
        layout, draws = self.spec.layout, self._draws
        scales = np.concatenate(draws.scales)
        weights = layout.to_weights @ np.concatenate(draws.latent).T + layout.base_weights[:, None]
        return Mixture(self.spec, weights, scales)

    @abstractmethod
    def loo(self) -> Any:
        """Return the expected log predictive density of each observation, left out in turn."""

    @abstractmethod
    def _summary(self, prob: float, scales: list[int]) -> pd.DataFrame: ...

    @abstractmethod
    def _predict(self, block: RowBlock, kind: str, prob: float) -> Array: ...

    @abstractmethod
    def _log_density(self, block: RowBlock) -> Array: ...


def _check_prob(prob: object) -> float:
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise BayesfoundError(f"prob must lie between 0 and 1, such as 0.95, and is {prob!r}.")
    return float(prob)
