"""The posterior of a model with learned widths, by quadrature over them.

At each point of a lattice of log widths the model is linear, and a fast engine samples it. The
points are then mixed by their evidence. On a smooth density, equal weights on an even lattice
converge faster than any power of its spacing (Trefethen and Weideman 2014).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import computing, progress_bar
from bayesfound.inference.nonlinear.widths import WINDOW, height, log_prior
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.samplers.evidence import log_evidence
from bayesfound.inference.samplers.pooling import FEWEST_DRAWS, interleaved, owners_of
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import held, restated

# In posterior sds, for one width, two and three.
_SPACINGS = (0.7, 1.2, 1.5)
MOST_WIDTHS = len(_SPACINGS)
_WIDEST_SPACING = 0.35  # In log width, for one width.
_SURPLUS, _LEAST_SHARE = 2, 0.02  # A point's first run is longer than its rough share needs.

Sampler = Callable[[LatentModel, int], Draws]


@dataclass(frozen=True, eq=False)
class _Node:
    log_widths: Array
    draws: Draws
    log_mass: float
    error: float


def suits_lattice(model: LatentModel) -> bool:
    """A density that ends at a prior's bound is not smooth."""
    priors = [model.hyperparameters[i].prior for i in model.width_places]
    is_smooth = all(prior and prior.bounds == (0, np.inf) for prior in priors)
    return 0 < len(priors) <= MOST_WIDTHS and is_smooth and not model.has_network


def run_lattice(
    model: LatentModel, sample: Sampler, draws: int, rng: np.random.Generator
) -> Draws | None:
    """`sample` takes a held model and a number of draws for each chain.

    None if the model has no mode at some width that may matter.
    """
    spacing = _SPACINGS[len(model.width_profiles) - 1]
    steps = spacing * np.minimum(
        [profile.sd for profile in model.width_profiles], _WIDEST_SPACING / _SPACINGS[0]
    )

    def run(log_widths: Array, count: int) -> _Node:
        with computing(model.latent.dense_size, progress=False):
            linear = held(model, np.exp(log_widths))
            own = sample(linear, max(count, FEWEST_DRAWS))
            value, error = log_evidence(linear, own, rng)
        own.hyperparameters[..., model.width_places] = np.exp(log_widths)
        own = replace(own, latent=restated(own.latent, linear, model))
        return _Node(log_widths, own, value + log_prior(model, log_widths, sampling=True), error)

    if not (flooded := _flood(model, steps)):
        return None
    (points, heights), nodes = flooded, []
    with progress_bar(len(points), "Sampling") as bar:
        for point, share in zip(points, special.softmax(heights), strict=True):
            nodes.append(run(point, math.ceil(min(1, _SURPLUS * share + _LEAST_SHARE) * draws)))
            bar.update()
    masses = np.array([node.log_mass for node in nodes])
    shares, chains = special.softmax(masses), len(nodes[0].draws.hyperparameters)

    owners, runs = owners_of(shares, chains, draws, rng), []
    for i, node in enumerate(nodes):
        needed = int((owners == i).sum(axis=1).max())
        is_enough = needed <= node.draws.hyperparameters.shape[1]
        runs.append((node if is_enough else run(node.log_widths, needed)).draws)
    total = float(special.logsumexp(masses) + np.log(steps).sum())
    error = float(np.linalg.norm(shares * [node.error for node in nodes]))
    return replace(interleaved(runs, owners, runs[shares.argmax()].engine), evidence=(total, error))


def _flood(model: LatentModel, steps: Array) -> tuple[list[Array], Array] | None:
    """Return the points that matter and their heights, spreading from the plausible ones."""
    centre = np.array([profile.plausible[0] for profile in model.width_profiles])
    axes, heights = np.eye(len(steps), dtype=int), dict[tuple[int, ...], float]()
    waiting = [
        tuple(axes[j] * round((seen - centre[j]) / steps[j]))
        for j, profile in enumerate(model.width_profiles)
        for seen in profile.plausible
    ]
    with progress_bar(None, "Exploring widths") as bar:
        for cell in waiting:
            if cell in heights:
                continue
            point = centre + steps * cell
            heights[cell] = height(held(model, np.exp(point))) + log_prior(model, point, True)
            if not np.isfinite(heights[cell]):
                return None
            if heights[cell] > max(heights.values()) - WINDOW:
                waiting += [tuple(cell + side * axis) for side, axis in product((-1, 1), axes)]
            bar.update()
    kept = {
        cell: value for cell, value in heights.items() if value > max(heights.values()) - WINDOW
    }
    return [centre + steps * cell for cell in kept], np.array(list(kept.values()))
