"""What every fit has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesfound import limits
from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError, require_choice, require_integer
from bayesfound.fits.printing import describe_fit
from bayesfound.inference.draws import Draws
from bayesfound.numerics.columns import Columns
from bayesfound.numerics.runtime import computing, slices
from bayesfound.predictive.mixture import Mixture
from bayesfound.predictive.quantity import Quantity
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
    _scale_draws: Array  # (any, scales)

    def __init__(self, spec: Spec, seed: int) -> None:
        self.spec = spec
        self.seed = seed

    @property
    def coef(self) -> pd.Series:
        """The linear and shrunken coefficients, in the data's units. An aliased one is NaN."""
        return pd.Series(self.spec.coef(self._latent), self.spec.coef_names, name="coef")

    @property
    def edf(self) -> pd.Series:
        """Effective degrees of freedom by term: its share of the hat matrix's trace."""
        by_label = pd.Series(self._edf).groupby(self.spec.labels).sum()
        return by_label.reindex(self.spec.edf_labels, fill_value=0.0).rename("edf")

    @property
    def lam(self) -> pd.Series:
        """λ of each penalised term, as given or as learned (a posterior's median).

        Passing it back as ``lam=`` gives the same amount of smoothing.
        """
        lam, scales = dict(self.spec.lams), self._scale_draws.T
        dispersion = self.spec.dispersion(scales)
        for scale, values in zip(self.spec.scales, scales, strict=True):
            if scale.kind == "tau" and scale.label in lam and scale.lam is None:
                with np.errstate(divide="ignore", invalid="ignore"):
                    lam[scale.label] = np.median(
                        dispersion * (scale.gain / values) ** (1 / scale.power)
                    )
        return pd.Series(lam, dtype=float, name="lam")

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Return each coefficient's and scale's estimate, sd and central `prob` interval."""
        shown = [i for i, scale in enumerate(self.spec.scales) if scale.prior]
        names = [*self.spec.coef_names, *(self.spec.scales[i].shown for i in shown)]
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
        parameter: str | None = None,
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
            ``"fitted"`` uses each group's own effects, and draws them for a group never seen.
            ``"zero"`` is a typical group, and ``"new"`` treats every group as never seen.
        exclude
            Terms to leave out. Their columns are then not needed.
        seed
            For new groups and simulated observations; by default the fit's own.
        parameter
            Predicts a parameter that has its own formula, such as ``"sigma"``.

        For the categorical family the columns have a second level, the class.
        """
        quantity, prob = Quantity(self.spec, kind, parameter), _check_prob(prob)
        rows, seed = self._rows(data, quantity, groups, exclude), self._seed(seed)
        columns, classes = SUMMARY_COLUMNS, quantity.classes
        if classes is not None:
            columns = pd.MultiIndex.from_product([columns, classes], names=[None, "class"])

        def summarised(block: RowBlock) -> Array:
            if classes is not None and kind == "observation":
                chances = self._predict(block, replace(quantity, kind="mean"), prob, seed)[..., 0]
                summary = _indicator_summary(chances, prob)
            else:
                summary = self._predict(block, quantity, prob, seed)
            return summary.transpose(1, 2, 0).reshape(-1, len(columns))

        values = rows.map(summarised, len(columns), self._row_cost(quantity))
        return pd.DataFrame(values, rows.table.index, columns, copy=False)

    def predict_draws(
        self,
        data: object = None,
        *,
        kind: str = "mean",
        groups: str = "fitted",
        exclude: str | Iterable[str] = (),
        seed: int | None = None,
        parameter: str | None = None,
    ) -> "xr.DataArray":
        """Return the draws behind `predict`, with dimensions (chain, draw, row).

        Rows have independent noise, which repeats from call to call unless `seed` changes.
        For the categorical family, observations are labels, and the rest gain a `class` dimension.
        """
        from bayesfound.fits.export import labelled_draws

        quantity = Quantity(self.spec, kind, parameter)
        rows, mixture = self._rows(data, quantity, groups, exclude), self._mixture(self._seed(seed))
        keys, classes = rows.noise_keys if kind == "observation" else None, quantity.classes
        width = len(mixture) * (1 if classes is None or keys is not None else len(classes))
        limits.check_array(
            len(rows.table) * width, "These draws", "Ask for fewer rows, or use predict()."
        )

        def draw(block: RowBlock) -> Array:
            if keys is not None:
                return mixture.observations(block, keys[block.positions])
            return quantity.of(mixture.predictors(block)).swapaxes(0, 1).reshape(-1, width)

        values = rows.map(draw, width, len(mixture))
        return labelled_draws(values, self._draws, rows.table.index, classes).rename(kind)

    def log_density(self, data: object = None) -> pd.Series:
        """Return the log predictive density of each row's response; NaN if a value is missing."""
        rows = Rows.read(self.spec, data, noise=True, response=True)
        cost = self._row_cost(Quantity(self.spec, "observation"))
        values = rows.map(lambda block: self._log_density(block)[:, None], 1, cost)
        return pd.Series(values[:, 0], rows.table.index, name="log_density")

    def group_effects(self, prob: float = 0.95) -> pd.DataFrame:
        """Return each group's deviations on the link scale, by (effect, group) as in ``1|g``."""
        if not self.spec.pooled:
            raise BayesfoundError("The model has no group effects. Add a term such as (1|g).")
        tables, prob = {}, _check_prob(prob)
        for term in self.spec.pooled:
            run, predictor = term.run, self.spec.predictors[term.predictor]
            places = np.arange(run.start, run.latent.stop).reshape(run.effects, -1).T
            for name, values in zip(term.term.effects, term.to_data, strict=True):
                columns = self.spec.blank_columns(run.levels)
                columns = columns.with_effects(
                    term.predictor, places, np.tile(values, (run.levels, 1))
                )
                table = self.contrast(columns, term.predictor, prob).set_axis(term.term.levels)
                tables[predictor.named(f"{name}|{term.term.factor}")] = table
        return pd.concat(tables, names=["effect", "group"])

    def to_arviz(self) -> "xr.DataTree":
        """Return the draws, sample statistics, data, log likelihood and predictive draws.

        On large data the last two are computed only for the rows that are read.
        """
        from bayesfound.fits.export import to_tree

        return to_tree(self._draws, self._mixture(self.seed))

    def plot(self, terms: str | Iterable[str] | None = None, *, prob: float = 0.95) -> "Figure":
        """Draw each term's contribution with its pointwise band, and return the figure."""
        from bayesfound.report.plots import plot_terms

        return plot_terms(self, terms, _check_prob(prob))

    def contrast(self, columns: Columns, predictor: int, prob: float) -> pd.DataFrame:
        """Summarise one of the predictors that some internal columns give."""
        with computing(self.spec.width):
            parts = [
                self._contrast(columns.take(rows), predictor, prob)
                for rows in slices(len(columns), 256)
            ]
        return pd.DataFrame(np.vstack(parts), columns=SUMMARY_COLUMNS)

    def __repr__(self) -> str:
        return describe_fit(
            self.spec, self._heading, self.summary(), self.edf, self.lam, self._remarks
        )

    def _rows(
        self, data: object, quantity: Quantity, groups: str, exclude: str | Iterable[str]
    ) -> Rows:
        require_choice("groups", groups, ("fitted", "zero", "new"))
        omitted = self.spec.find(exclude, "exclude").union(quantity.unused)
        return Rows.read(self.spec, data, omitted, groups, noise=quantity.kind == "observation")

    def _seed(self, seed: object) -> int:
        return self.seed if seed is None else require_integer("seed", seed, 0)

    def _mixture(self, seed: int) -> Mixture:
        count = self._draws.scales.shape[0] * self._draws.scales.shape[1]
        latent, scales = (
            x.reshape(count, x.shape[2]) for x in (self._draws.latent, self._draws.scales)
        )
        return Mixture(self.spec, latent, scales, seed)

    @abstractmethod
    def _row_cost(self, quantity: Quantity) -> int:
        """Return how many numbers it takes to predict one row."""

    @abstractmethod
    def _contrast(self, columns: Columns, predictor: int, prob: float) -> Array: ...

    @abstractmethod
    def loo(self) -> Any:
        """Return the expected log predictive density of each observation, left out in turn."""

    @abstractmethod
    def _summary(self, prob: float, scales: list[int]) -> pd.DataFrame: ...

    @abstractmethod
    def _predict(self, block: RowBlock, quantity: Quantity, prob: float, seed: int) -> Array:
        """Return a summary of shape (classes or 1, rows, 4)."""

    @abstractmethod
    def _log_density(self, block: RowBlock) -> Array: ...


def _indicator_summary(chance: Array, prob: float) -> Array:
    """Summarise a variable that is 1 with this probability, and otherwise 0."""
    tail = (1 - prob) / 2
    sd = np.sqrt(chance * (1 - chance))
    return np.stack([chance, sd, chance > 1 - tail, chance > tail], axis=-1)


def _check_prob(prob: object) -> float:
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise BayesfoundError(f"prob must lie between 0 and 1, such as 0.95, and is {prob!r}.")
    return float(prob)
