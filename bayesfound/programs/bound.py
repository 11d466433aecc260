"""A user's program with its arguments: its sites, and their values over draws."""

import gc
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.errors import TracerArrayConversionError
from numpyro import handlers
from numpyro.infer import init_to_feasible
from numpyro.ops.provenance import eval_provenance

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.interrupts import interruptible
from bayesfound.base.runtime import computing, padded, slices
from bayesfound.programs.described import Site, WholeData, can_draw, describe, log_density

Trace = Mapping[str, dict[str, Any]]
Samples = Mapping[str, Array]

_BLOCK_VALUES = 2**25


class Bound:
    """Calling it runs the program on its arguments, for fitting.

    `redrawn` names the latent sites whose fitted draws belong to other rows, and are not used.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> None:
        if not callable(fn):
            raise BayesfoundError(
                f"Program takes a NumPyro function first, not a {type(fn).__name__}. For a "
                "formula use Model."
            )
        self.fn, self.name = fn, getattr(fn, "__name__", type(fn).__name__)
        try:
            inspect.signature(fn).bind(*args, **kwargs)
        except TypeError as error:
            raise BayesfoundError(f"These are not {self.name}'s arguments: {error}.") from error
        self._arguments = _copied((args, dict(kwargs)))
        self.sites: dict[str, Site] = {}
        self.redrawn: set[str] = set()
        self._widened: list[str] = []
        self._own_float32 = 0
        with self.running():
            pass

    def __call__(self) -> None:
        # Missing values on which nothing depends integrate out exactly, so a fit never sees them.
        gaps = {name: jnp.zeros(self.sites[name].shape) for name in self.named("missing")}
        with handlers.block(hide=[*gaps]), handlers.substitute(data=gaps):
            self._run()

    def _run(self) -> None:
        args, kwargs = _copied(self._arguments)
        with (whole := WholeData()):
            try:
                self.fn(*args, **kwargs)
            except (TypeError, ValueError) as error:
                if not whole.widened or "shape" not in str(error):
                    raise
                raise _not_whole(whole.widened, error) from error
        self._widened = whole.widened

    @cached_property
    def parents(self) -> dict[str, set[str]]:
        """For each sample site, the latent sites on which its distribution depends."""
        drawn = {name: self.sites[name] for name in (*self.named("latent"), *self.named("missing"))}
        blanks = {n: np.zeros(s.shape, int if s.is_discrete else float) for n, s in drawn.items()}
        found = eval_provenance(lambda **values: self.densities(values), **blanks)
        return {name: set(own) - {name} for name, own in found.items()}

    def densities(self, values: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
        """Return the terms of each sample site's log density."""
        trace = self.trace(values, jax.random.key(0))
        return {n: log_density(site) for n, site in trace.items() if site["type"] == "sample"}

    def named(self, role: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.role == role]

    @property
    def observation_count(self) -> int:
        """The number of terms in the log likelihood."""
        if not (names := self.named("observed")):
            raise BayesfoundError(
                f"{self.name} observes nothing under these arguments. Pass the response too, to a "
                "site with obs=."
            )
        return sum(math.prod(self.sites[name].terms) for name in names)

    @cached_property
    def can_simulate(self) -> bool:
        """Whether every observed distribution can be drawn from, as one's own class may not."""
        if not (names := self.named("observed")):
            return False
        key, function = jax.random.key(0), values_of(*names)
        try:
            with self.running():
                jax.eval_shape(lambda: function(self._feasible(), key))
        except NotImplementedError:
            return False
        return True

    def observations(self, samples: Samples) -> dict[str, Array]:
        """Return each observed site's values, flattened."""

        def read(trace: Trace, _: AnyArray) -> dict[str, AnyArray]:
            shapes = {name: self.sites[name].shape for name in self.named("observed")}
            return {name: jnp.broadcast_to(trace[name]["value"], s) for name, s in shapes.items()}

        found = self.over(read, {name: values[:1] for name, values in samples.items()}, 0)
        return {name: np.array(found[name], float).ravel() for name in self.named("observed")}

    def unmasked(self, samples: Samples) -> dict[str, Array]:
        """Return for each observed site a flat mask of the terms that count: a masked one is 0."""
        ends = {name: values[[0, -1]] for name, values in samples.items()}
        names = self.named("observed")
        found = self.over(lambda trace, _: {n: log_density(trace[n]) for n in names}, ends, 0)
        return {n: found[n].any(axis=0).ravel() | (not self.sites[n].is_masked) for n in names}

    def top_level(self, samples: Samples) -> list[str]:
        """Return the latent sites whose prior is the same in the first draw as in the last."""
        ends = {name: values[[0, -1]] for name, values in samples.items()}

        def read(trace: Trace, _: AnyArray) -> dict[str, AnyArray]:
            return {name: trace[name]["fn"].log_prob(jnp.array(ends[name][0])) for name in ends}

        return [name for name, own in self.over(read, ends, 0).items() if np.array_equal(*own)]

    @contextmanager
    def running(self, progress: bool = True) -> Iterator[None]:
        """Enter float64.

        JAX may still hold the float32 form of a NumPy array that the function closes over, from
        the user's own run. It would use that and fail, so then its caches are cleared.
        """
        with computing(0, progress):
            if self._survey() > self._own_float32:
                jax.clear_caches()
                gc.collect()
                self._own_float32 = self._survey()
            yield

    def _survey(self) -> int:
        """Learn the sites, and return how many float32 arrays the function closes over."""

        def run() -> None:
            trace = self._feasible()
            try:
                described = {name: describe(site) for name, site in trace.items()}
            except BayesfoundError as error:
                if self._widened:
                    raise _not_whole(self._widened, error) from error
                raise
            self.sites = sites = {name: site for name, site in described.items() if site}
            for name, site in sites.items():
                is_gap = site.note == "idle" and site.role == "latent" and can_draw(trace[name])
                if is_gap and not any(name in own for own in self.parents.values()):
                    sites[name] = replace(site, role="missing")

        try:
            constants = jax.make_jaxpr(run)().consts
        except TypeError as error:
            if not (isinstance(error, TracerArrayConversionError) or "pandas." in str(error)):
                raise
            raise BayesfoundError(
                f"{self.name} mixes values that JAX traces with NumPy or pandas. Pass a Series as "
                ".to_numpy(), compute with jax.numpy, and inside the function wrap an array in "
                "jnp.asarray before scan or a parameter indexes it."
            ) from error
        return sum(getattr(each, "dtype", None) == np.float32 for each in constants)

    def trace(self, values: Mapping[str, AnyArray], key: AnyArray) -> Trace:
        kept = {name: value for name, value in values.items() if name not in self.redrawn}
        return handlers.trace(handlers.substitute(handlers.seed(self._run, key), kept)).get_trace()

    def over(self, function: Callable[[Trace, AnyArray], Any], samples: Samples, seed: int) -> Any:
        """Stack ``function(trace, key)`` over flat draws of the latent sites."""
        with self.running():
            return self._mapper(lambda trace, key, _: function(trace, key), seed)(samples, None)

    def by_rows(
        self,
        function: Callable[[Trace, AnyArray], AnyArray],
        samples: Samples,
        seed: int,
        positions: Array,
    ) -> Iterator[Array]:
        """Yield a vector's entries at `positions` in blocks of shape (some of them, draws).

        Rows cannot be split in a program that is not ours, so it runs again for each block.
        """
        draws = len(next(iter(samples.values())))
        size = max(1, min(len(positions), _BLOCK_VALUES // draws))
        run = self._mapper(lambda trace, key, rows: function(trace, key)[rows], seed)
        for part in slices(len(positions), size):
            with self.running():
                values = run(samples, padded(positions[part], size))
            yield np.array(values[:, : part.stop - part.start].T, float, order="C")

    def _feasible(self) -> Trace:
        feasible = handlers.substitute(handlers.seed(self._run, 0), substitute_fn=init_to_feasible)
        return handlers.trace(feasible).get_trace()

    def _mapper(self, function: Callable[..., Any], seed: int) -> Callable[[Samples, Any], Any]:
        @jax.jit
        def run(samples: Samples, extra: Any) -> Any:
            def one(pair: tuple[Any, Any]) -> Any:
                return function(self.trace(pair[0], pair[1][0]), pair[1][1], extra)

            count = len(next(iter(samples.values())))
            return jax.lax.map(one, (samples, jax.random.split(jax.random.key(seed), (count, 2))))

        return interruptible(lambda samples, extra: jax.device_get(run(_copied(samples), extra)))


def _not_whole(plates: list[str], error: Exception) -> BayesfoundError:
    return BayesfoundError(
        f"The plate {listing(plates)} is subsampled. A fit uses all of its rows, and the program "
        "does not run on those. Pass the whole data and index it by the plate, or remove "
        f"subsample_size. It failed with: {error}"
    )


def _copied(tree: Any) -> Any:
    """JAX remembers how it converted an array, whatever the precision, so each run gets its own."""
    return jax.tree.map(_copied_leaf, tree, is_leaf=lambda node: type(node) is dict)


def _copied_leaf(leaf: Any) -> Any:
    if type(leaf) is dict:  # JAX would sort its keys.
        return {key: _copied(value) for key, value in leaf.items()}
    if isinstance(leaf, pd.DataFrame | pd.Series):
        return leaf.copy()
    if isinstance(leaf, np.ndarray):
        return leaf.astype(float) if leaf.dtype.kind == "f" else leaf.copy()
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating):
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return leaf.astype(float)
    return leaf


def counted_values(terms: Array, count: int) -> Array:
    """Return the positions among a site's `count` values of those whose terms are marked."""
    return np.flatnonzero(np.repeat(terms, count // max(len(terms), 1)))


def likelihood_of(*sites: str) -> Callable[[Trace, AnyArray], AnyArray]:
    return lambda trace, _: jnp.concatenate([jnp.ravel(log_density(trace[s])) for s in sites])


def values_of(*sites: str) -> Callable[[Trace, AnyArray], AnyArray]:
    def read(trace: Trace, key: AnyArray) -> AnyArray:
        pairs = zip(sites, jax.random.split(key, len(sites)), strict=True)
        return jnp.concatenate([jnp.ravel(_simulated(trace[name], own)) for name, own in pairs])

    return read


def _simulated(site: dict[str, Any], key: AnyArray) -> AnyArray:
    """Return a site's value, drawn afresh if it was observed."""
    if not site.get("is_observed"):
        return site["value"]
    shape = jnp.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
    return site["fn"].expand(shape[: len(shape) - site["fn"].event_dim]).sample(key)
