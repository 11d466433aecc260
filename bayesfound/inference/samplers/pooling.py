"""One set of draws from several runs, each of a part of the posterior whose mass is known."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.inference.laplace.multimodal import Peak
from bayesfound.inference.samplers.draws import Draws, Mixing
from bayesfound.inference.samplers.evidence import log_evidence
from bayesfound.model.latent_model import LatentModel

FEWEST_DRAWS = 100  # In each chain of a run whose mass is to be measured.
# Chains that spend less time at the mode where they began show that no barrier surrounds it.
_LEAST_STAY = 0.1
_WORTH_A_NOTE = 0.01  # A mode's share of the mass.

type Result = tuple[Draws, Mixing, list[str]]
type Confine = Callable[[Draws], Draws]


class _DesertedError(Exception):
    """The chains have left their mode."""


def owners_of(shares: Array, chains: int, draws: int, rng: np.random.Generator) -> Array:
    """Return the run behind each (chain, draw). A chain has each in its share, in random order."""
    slots = (np.arange(draws) + rng.random((chains, 1))) / draws
    return rng.permuted(np.searchsorted(np.cumsum(shares)[:-1], slots), axis=1)


def interleaved(runs: Sequence[Draws], owners: Array, engine: str) -> Draws:
    """Fill each chain from its `owners`, whose own draws keep their order."""
    places, start = np.empty(owners.shape, int), 0
    for i, run in enumerate(runs):
        places[owners == i] = start + np.cumsum(owners == i, axis=1)[owners == i] - 1
        start += run.hyperparameters.shape[1]
    shared = [name for name in runs[0].statistics if all(name in run.statistics for run in runs)]
    parts = [
        (r.latent, r.hyperparameters, r.local, {name: r.statistics[name] for name in shared})
        for r in runs
    ]
    chains = np.arange(len(owners))[:, None]
    return Draws(engine, *jax.tree.map(lambda *x: np.hstack(x)[chains, places], *parts))


def sample_peaks(
    model: LatentModel,
    peaks: Sequence[Peak],
    sample: Callable[[Peak, int, Confine], Result],
    draws: int,
    rng: np.random.Generator,
) -> Result:
    """Sample around each mode, and mix the runs by their masses, which bridge sampling measures.

    Every point belongs to its nearest mode. A run keeps only the draws that belong to its own, so
    it does not matter whether its chains can cross to another.
    """
    kept, results, masses = list(peaks), [], []
    for peak in reversed(peaks):
        is_own = partial(_is_nearest, tuple(kept), peak)
        confine = partial(_confined, is_own, _LEAST_STAY if len(kept) > 1 else 0)
        try:
            result = sample(peak, max(draws, FEWEST_DRAWS), confine)
        except _DesertedError:
            kept.remove(peak)
            continue
        results.append(result)
        masses.append(log_evidence(model, result[0], rng, is_own)[0])
    shares, runs = special.softmax(masses), [result[0] for result in results]
    owners = owners_of(shares, len(runs[0].hyperparameters), draws, rng)
    mixed = interleaved(runs, owners, runs[shares.argmax()].engine)

    # Mixed draws would hide a run's faults, so the worst run that matters speaks for them.
    weighty = [own for own, share in zip(results, shares, strict=True) if share > _WORTH_A_NOTE]
    mixing = max((own[1] for own in weighty), key=lambda own: (len(own.problems), -own.ess))
    notes = [note for own in weighty for note in own[2]]
    if len(weighty) > 1:
        listed = ", ".join(f"{share:.0%}" for share in np.sort(shares)[::-1][: len(weighty)])
        notes.append(
            f"The posterior has {len(weighty)} modes, with {listed} of its mass, since the rows "
            "can be explained in more than one way. A mean may lie between them: plot the draws."
        )
    return mixed, mixing, notes


def _is_nearest(peaks: Sequence[Peak], peak: Peak, latent: Array) -> Array:
    return np.argmin([each.distances(latent) for each in peaks], axis=0) == peaks.index(peak)


def _confined(is_own: Callable[[Array], Array], least: float, draws: Draws) -> Draws:
    """Spread the draws that are in the region over all the places, in their order."""
    inside = np.flatnonzero(mask := is_own(draws.latent))
    if mask.mean() < least:
        raise _DesertedError
    picks = inside[np.arange(mask.size) * len(inside) // mask.size].reshape(mask.shape)
    arrays = draws.latent, draws.hyperparameters, draws.local, dict(draws.statistics)
    latent, hyperparameters, local, statistics = jax.tree.map(
        lambda x: np.concatenate(x)[picks], arrays
    )
    return replace(
        draws, latent=latent, hyperparameters=hyperparameters, local=local, statistics=statistics
    )
