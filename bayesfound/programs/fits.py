"""What the mode and the posterior of a user's program both have."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_integer, require_share, warn
from bayesfound.base.names import resolve
from bayesfound.base.runtime import slices
from bayesfound.data.table import sampled
from bayesfound.inference.summaries import log_mean_exp, summarise
from bayesfound.programs.bound import Bound, Samples, counted_values, likelihood_of, values_of
from bayesfound.programs.described import SEEN, UNSEEN
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.effects import Estimand, build_grid, effect_frame
from bayesfound.results.estimands.estimates import Estimates
from bayesfound.results.estimands.hypothesis import hypothesis
from bayesfound.results.fits import psis
from bayesfound.results.prediction.forecaster import SUMMARY_COLUMNS
from bayesfound.results.tables import summary_text

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.utils import ELPDData

_MOST_DERIVED = 100  # Entries of a deterministic site that a summary shows.
_MOST_EXPORTED = 2**22  # Its values over all the draws, for ArviZ.
_SMOOTHED_ROWS = 256  # At once.


class Entries(NamedTuple):
    """Some sites' numbers, one by one. `series` has shape (chain, draw, entries)."""

    names: pd.Index
    sites: Array
    series: Array

    @classmethod
    def of(cls, flat: Samples, shape: tuple[int, ...]) -> "Entries":
        places = [
            (name, at) for name, values in flat.items() for at in np.ndindex(values.shape[1:])
        ]
        names = [f"{name}[{', '.join(map(str, at))}]" if at else name for name, at in places]
        series = np.concatenate([v.reshape(*shape, -1) for v in flat.values()], 2, dtype=float)
        return cls(pd.Index(names), np.array([name for name, _ in places]), series)


class ProgramFit:
    """What both have. Methods that take arguments for the program default to the fitted ones."""

    _heading: str
    _remarks: list[str]

    def __init__(self, bound: Bound, samples: Samples, seed: int) -> None:
        self._bound, self.seed = bound, seed
        self._samples = {name: samples[name] for name in bound.named("latent")}
        self._flat = {name: np.concatenate(values) for name, values in self._samples.items()}
        self._shape = next(iter(samples.values())).shape[:2]
        self._draw_count = math.prod(self._shape)
        self._observed = bound.named("observed")

    def samples(self, group_by_chain: bool = False) -> dict[str, Array]:
        """Return the latent sites' draws, as NumPyro's `Predictive` takes them."""
        return {k: v.copy() for k, v in (self._samples if group_by_chain else self._flat).items()}

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Return a row for each entry of the latent sites, and of small deterministic ones."""
        values = summarise(
            np.concatenate(self._entries.series).T.copy(), require_share("prob", prob)
        )
        return pd.DataFrame(values, self._entries.names, SUMMARY_COLUMNS)

    def predict(
        self,
        /,
        *args: Any,
        site: str | None = None,
        prob: float = 0.95,
        seed: int | None = None,
        **kwargs: Any,
    ) -> pd.DataFrame:
        """Summarise a site under new arguments: by default the observed one, drawn afresh."""
        (bound, site), prob = self._asked(args, kwargs, site), require_share("prob", prob)
        shape, seed = bound.sites[site].shape, self._seed(seed)
        blocks = bound.by_rows(values_of(site), self._flat, seed, np.arange(math.prod(shape)))
        values = np.vstack([np.empty((0, 4)), *(summarise(block, prob) for block in blocks)])
        index = pd.MultiIndex.from_product(map(range, shape)) if len(shape) > 1 else None
        tables = (each for each in (*args, *kwargs.values()) if isinstance(each, pd.DataFrame))
        index = next((table.index for table in tables if (len(table),) == shape), index)
        return self._at_estimate(pd.DataFrame(values, index, SUMMARY_COLUMNS), bound, site)

    def predict_draws(
        self, /, *args: Any, site: str | None = None, seed: int | None = None, **kwargs: Any
    ) -> "xr.DataArray":
        """Return the draws behind `predict`, with dimensions (chain, draw, row, ...)."""
        import xarray as xr

        bound, site = self._asked(args, kwargs, site)
        shape = bound.sites[site].shape
        size = self._draw_count * math.prod(shape)
        limits.check_array(size, "These draws", "Ask for fewer rows, or use predict().")
        values = bound.over(values_of(site), self._flat, self._seed(seed))
        dims = ["chain", "draw", "row", *(f"{site}_dim_{i}" for i in range(1, len(shape)))]
        return xr.DataArray(
            values.reshape(*self._shape, *shape), dims=dims[: 2 + len(shape)], name=site
        )

    def log_density(self, /, *args: Any, **kwargs: Any) -> pd.Series:
        """Return the log predictive density of each observation, or NaN where it is masked."""
        bound = self._rebound(args, kwargs)
        _require_whole_terms(bound)
        blocks = bound.by_rows(
            likelihood_of(*bound.named("observed")),
            self._flat,
            self.seed,
            np.arange(bound.observation_count),
        )
        scores = pd.Series(np.concatenate([*map(log_mean_exp, blocks)]), name="log_density")
        return scores.where(np.hstack([*bound.unmasked(self._flat).values()]))

    def _new_arguments(self, data: object) -> tuple[tuple, dict[str, Any]]:
        """Return the positional and keyword arguments in `data`, if the program can take them."""
        if not isinstance(data, Mapping | tuple):
            raise BayesfoundError(
                "For a program, data holds its arguments: a dict of keywords, or a tuple."
            )
        args, kwargs = ((), dict(data)) if isinstance(data, Mapping) else (data, {})
        self._rebound(args, kwargs)
        return args, kwargs

    def loo(self) -> "ELPDData":
        """Return ArviZ's Pareto-smoothed result. Each unmasked term is an observation."""
        import xarray as xr

        _require_whole_terms(self._bound)
        if factors := self._bound.named("factor"):
            warn(f"The score leaves out the factor {listing(factors)}: only sites with obs= count.")
        found = self._some_left_out if len(self._counted) <= psis.SAMPLED_ROWS else None
        found = found or self._leave_out(self._counted)
        scores = xr.DataArray(found.scores, {"row": found.positions}, "row")
        return psis.psis_result(scores, found.fitted.sum(), found.pareto_k, found.draws)

    @cached_property
    def _some_left_out(self) -> psis.LeftOut | None:
        if not self._observed or self._draw_count < psis.FEWEST_DRAWS:
            return None
        return self._leave_out(self._counted[sampled(len(self._counted), psis.SAMPLED_ROWS)])

    @cached_property
    def _unmasked(self) -> dict[str, Array]:
        return self._bound.unmasked(self._flat)

    @cached_property
    def _counted(self) -> Array:
        return np.arange(self._bound.observation_count)[np.hstack([*self._unmasked.values()])]

    @cached_property
    def _observations(self) -> dict[str, Array]:
        """Each observed site's values, flattened."""
        return self._bound.observations(self._flat)

    @cached_property
    def _smooths(self) -> dict[str, Callable[..., Estimand]]:
        """The names that were given to `Smooth.sample`, each with the maker of its curve."""
        sites = self._bound.sites.items()
        return {name.rpartition("_")[0]: site.curve for name, site in sites if site.curve}

    def effect(
        self,
        name: str,
        *,
        at: Any = None,
        by: str | None = None,
        derivative: int = 0,
        relative_to: Any = None,
        simultaneous: bool = False,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """Return the curve of the `Smooth` that was sampled as `name`, as for a model's term."""
        if not self._smooths:
            raise BayesfoundError("The program has no bf.Smooth. Use predict(..., site=).")
        name = resolve(name, {each: each for each in self._smooths}, "effect")
        estimand = self._smooths[name](*self._estimate_and_draws(f"{name}_coef"))
        grid = build_grid(estimand, at, by, derivative, relative_to)
        return effect_frame(estimand, grid, require_share("prob", prob), simultaneous)

    def hypothesis(self, expression: str) -> Estimates:
        """Return any formula arithmetic on the names in `summary`, as a model's fit does."""
        return hypothesis(expression, self._entries.names.tolist(), self._parameter_curves)

    def _parameter_curves(self, names: list[str]) -> Curves:
        series = self._entries.series[..., self._entries.names.get_indexer(names)]
        return Curves.of_draws(np.concatenate(series).T[None], len(series))

    def to_arviz(self) -> "xr.DataTree":
        """Return the draws, data, log likelihood and predictive draws, each site flattened."""
        from bayesfound.programs.export import to_tree

        most = max(_MOST_DERIVED, _MOST_EXPORTED // self._draw_count)
        names = [n for n in self._bound.named("deterministic") if self._bound.sites[n].size <= most]
        shown = {
            name: values.reshape(*self._shape, *values.shape[1:])
            for name, values in self._with_derived(self._flat, names).items()
        }
        return to_tree(self._bound, shown, self._flat, self._unmasked, self.seed, *self._sampling())

    def save(self, path: object = None, data: bool = True) -> NoReturn:
        raise BayesfoundError(
            "A saved fit holds no code, and this one needs your program's. Keep its draws with "
            "fit.to_arviz().to_netcdf(path)."
        )

    def _replicates(self, most: int, count: int) -> list[tuple[str, Array, Array]]:
        """Return each observed site's name, some of its values, and `count` simulations of them."""
        kept = np.linspace(0, self._draw_count - 1, count).astype(int)
        few, found = {name: values[kept] for name, values in self._flat.items()}, []
        for name, observed in self._observations.items():
            rows = counted_values(self._unmasked[name], len(observed))
            rows = rows[sampled(len(rows), most)]
            (values,) = self._bound.by_rows(values_of(name), few, self.seed, rows)
            found.append((name, observed[rows], values.T))
        return found

    def __repr__(self) -> str:
        table = summary_text(self.summary()).to_string(max_rows=60)
        return "\n\n".join([f"{self._heading}: {self._bound.name}", table, *self._remarks])

    @cached_property
    def _derived(self) -> list[str]:
        """The deterministic sites that are parameters rather than a value for each row."""
        sites = self._bound.sites
        rows = {sites[name].shape[:1] for name in self._observed} - {()}

        def is_parameter(name: str) -> bool:
            bases = (sites.get(f"{name}_{suffix}") for suffix in ("decentered", "base"))
            return any(bases) or sites[name].shape[:1] not in rows  # A reparameterised site is one.

        names = self._bound.named("deterministic")
        return [n for n in names if 0 < sites[n].size <= _MOST_DERIVED and is_parameter(n)]

    def _with_derived(self, flat: Samples, names: list[str] | None = None) -> dict[str, Array]:
        found, wanted = dict(flat), self._derived if names is None else names
        if wanted:
            found |= self._bound.over(lambda t, _: {n: t[n]["value"] for n in wanted}, flat, 0)
        return {name: found[name] for name in self._bound.sites if name in found}

    @cached_property
    def _shown(self) -> dict[str, Array]:
        return self._with_derived(self._flat)

    def _summarised(self, sites: Samples) -> dict[str, Array]:
        hidden = "internal", "idle"
        return {name: v for name, v in sites.items() if self._bound.sites[name].note not in hidden}

    @cached_property
    def _entries(self) -> "Entries":
        return Entries.of(self._summarised(self._shown), self._shape)

    def _entries_of(self, sites: list[str]) -> list[str]:
        return self._entries.names[np.isin(self._entries.sites, sites)].tolist()

    @property
    def _scales(self) -> list[str]:
        """The summary's rows that must be positive."""
        return self._entries_of([n for n, site in self._bound.sites.items() if site.is_positive])

    def _rebound(self, args: tuple, kwargs: dict[str, Any]) -> Bound:
        if not args and not kwargs:
            return self._bound
        bound = Bound(self._bound.fn, args, kwargs)
        bound.redrawn = {name for name in self._flat if name.endswith(UNSEEN)}
        bound.redrawn -= {name for name in bound.redrawn if self._has_same_gaps(bound, name)}
        for name, values in self._flat.items():
            if (
                name in bound.sites.keys() - bound.redrawn
                and bound.sites[name].shape != values.shape[1:]
            ):
                raise BayesfoundError(
                    f"Under these arguments {name} has shape {bound.sites[name].shape}, and it was "
                    f"fitted with {values.shape[1:]}. Keep its size fixed, or give new entries a "
                    "site of their own, which is then drawn from its prior."
                )
        return bound

    def _has_same_gaps(self, bound: Bound, unseen: str) -> bool:
        """Whether the values that were imputed for an `obs_mask` are for these very rows."""
        name = unseen.removesuffix(UNSEEN) + SEEN
        return (
            name in self._observed
            and name in bound.named("observed")
            and np.array_equal(bound.observations(self._flat)[name], self._observations[name], True)
            and np.array_equal(bound.unmasked(self._flat)[name], self._unmasked[name])
        )

    def _asked(self, args: tuple, kwargs: dict[str, Any], site: str | None) -> tuple[Bound, str]:
        if not isinstance(site, str | None):
            raise BayesfoundError(
                "site names what to predict. If your program has its own argument site, prob or "
                "seed, pass that by position."
            )
        bound = self._rebound(args, kwargs)
        if site is None and len(self._observed) != 1:
            raise BayesfoundError(f"Say what to predict: site= one of {listing(bound.sites, 20)}.")
        known = {name: name for name in bound.sites}
        if site is None:  # Only under obs_mask does the observed site's name have an ending.
            (site,) = self._observed
            site = site if site in known else site.removesuffix(SEEN)
            site = site + SEEN if site + SEEN in known else site
        return bound, resolve(site, known, "site")

    def _seed(self, seed: int | None) -> int:
        return self.seed if seed is None else require_integer("seed", seed, 0)

    def _estimate_and_draws(self, site: str) -> tuple[Array, Array]:
        draws = self._with_derived(self._flat, [site])[site]
        return draws.mean(axis=0), draws

    def _at_estimate(self, table: pd.DataFrame, bound: Bound, site: str) -> pd.DataFrame:
        return table

    def _sampling(self) -> tuple[Samples, Array | None]:
        """Return the sampler's statistics, and each draw's log prior."""
        return {}, None

    def _efficiency(self) -> float:
        return 1.0

    def _leave_out(self, positions: Array) -> psis.LeftOut:
        bound, sites = self._bound, [self._bound.sites[name] for name in self._observed]
        run = partial(bound.by_rows, samples=self._flat, seed=self.seed, positions=positions)
        has_ranks = all(site.shape == site.terms for site in sites) and bound.can_simulate
        copies = run(values_of(*self._observed)) if has_ranks else None
        observed = np.concatenate([*self._observations.values()])[positions]
        parts, totals, efficiency = [], np.zeros(self._draw_count), self._efficiency()
        for block in run(likelihood_of(*self._observed)):
            own, observed = np.split(observed, [len(block)])
            drawn = next(copies) if copies else np.full((len(block), 1), np.nan)
            totals += block.sum(axis=0)
            for rows in slices(len(block), _SMOOTHED_ROWS):
                log_weights, pareto_k = psis.smooth_weights(block[rows], efficiency)
                weights, gaps = np.exp(log_weights), drawn[rows] - own[rows, None]
                below = [
                    (weights * side).sum(axis=1) + 0 * gaps[:, 0] for side in (gaps < 0, gaps <= 0)
                ]
                means = (weights * drawn[rows]).sum(axis=1)
                parts.append(
                    np.vstack([*psis.scored(block[rows], log_weights), pareto_k, *below, means])
                )
        whole = totals if len(positions) == len(self._counted) else None
        return psis.LeftOut.of(positions, np.hstack(parts), self._draw_count, whole)


def _require_whole_terms(bound: Bound) -> None:
    """A factor with a term for each observation may be a part of its density, or may be a prior."""
    shapes = {bound.sites[name].terms for name in bound.named("observed")} - {(), (1,)}
    if factors := [name for name in bound.named("factor") if bound.sites[name].shape in shapes]:
        raise BayesfoundError(
            f"The factor {listing(factors)} has a term for each observation, which a score would "
            "leave out. If it belongs to the likelihood, put it in the observed distribution, as "
            "NumPyro's truncated and censored ones do. If it is a prior, pass its sum to factor()."
        )
