"""Placing the kernels' centres, and searching for the widths that were not given.

At given widths a model is linear in fixed columns, so each trial is an ordinary fit. The search
maximises that fit's marginal density, as `map()` does for the other hyperparameters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.runtime import computing, progress_bar
from bayesfound.inference.laplace.smooth_mode import SmoothMode, smooth_mode
from bayesfound.inference.modes import is_copying
from bayesfound.inference.prior_density import PriorDensity
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.assembly import Assembled
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import held
from bayesfound.model.runs import WidthProfile
from bayesfound.model.specification import build_model
from bayesfound.terms.dictionary import Radial, radials_in

WINDOW = 7.0  # Widths whose log density is further below the best have no say.
_RUNG = 0.5  # The scan's step, in log width.
_CLIMB_STEPS = _RUNG / 2, _RUNG / 12
_WIDEST_RUNG, _NARROWEST = 5, -8  # The scan's ends from a typical width: in rungs, and in its log.
_HOPELESS = 3 * WINDOW  # A scan with no centres to spare stops this far below its best.
_SCAN_CENTRES = 150
_FEWEST_CENTRES, _CENTRES_PER_DIRECTION = 32, 1.25
_SEEN = 1e-4  # The share of its variance that the data take from a direction.


def specify(assembled: Assembled, priors: object) -> LatentModel:
    """Return the model with every kernel on its centres, and each learned width at its mode."""
    radial = radials_in(term for design in assembled.designs for term in design.terms)
    rows, learned = assembled.rows, [term for term in radial if term.typical]
    given = {term: term.placed(rows, term.reach) for term in radial if not term.typical}

    def build(terms: Sequence[Radial]) -> LatentModel:
        new: dict[Any, Radial] = {**given, **dict(zip(learned, terms, strict=True))}
        designs = [d.with_terms(new[t] for t in d.terms if t in new) for d in assembled.designs]
        placed = replace(assembled, designs=tuple(designs)) if radial else assembled
        limits.check_columns(placed.width, "The model", "Give gp() a smaller k.")
        with computing(placed.designs[0].width):
            return build_model(placed, priors)

    if not learned:
        return build([])
    search = _Search(build(learned), learned, build)
    peak, width_profiles = search.run()
    terms = []
    for j, (term, profile) in enumerate(zip(learned, width_profiles, strict=True)):
        # One set of centres must serve every width that the posterior allows.
        narrow = min(peak[j] - min(2 * profile.sd, _RUNG), min(profile.plausible) + _RUNG / 2)
        covering = term.placed(rows, math.exp(narrow), search.centres_needed(peak, j, narrow))
        terms.append(covering.at(math.exp(peak[j])))
    return replace(build(terms), width_profiles=width_profiles)


def height(linear: LatentModel) -> float:
    """Return a held model's log marginal density at its mode; −∞ if it has none."""
    mode = _rough_mode(linear)
    return mode.height if mode else -np.inf


def _rough_mode(linear: LatentModel) -> SmoothMode | None:
    try:
        with computing(linear.latent.dense_size, progress=False):
            mode = smooth_mode(UnconstrainedSpace(linear, sampling=False), None, exact=False)
            return None if is_copying(mode.marginal, mode.expansion) else mode
    except BayesfoundError:  # If no width has a mode, the fit itself will say why.
        return None


def log_prior(model: LatentModel, log_widths: Array, sampling: bool) -> float:
    """For `sampling`, the density is of the logs. Otherwise it is of the widths themselves."""
    hyperparameters = [model.hyperparameters[i] for i in model.width_places]
    density = PriorDensity([hyper.prior for hyper in hyperparameters if hyper.prior])
    with computing(0):
        parts = density(np.exp(log_widths)[None])[0, 0]
    if sampling:
        return float(parts.sum() + log_widths.sum()) + density.log_constant
    return float(parts[[not hyper.is_flat_at_mode for hyper in hyperparameters]].sum())


class _Search:
    """Scans each width in turn with few centres, since there may be several modes, then climbs."""

    def __init__(
        self,
        outline: LatentModel,
        terms: Sequence[Radial],
        build: Callable[[Sequence[Radial]], LatentModel],
    ) -> None:
        self._outline, self._terms, self._build = outline, terms, build
        self._placed = cache(lambda j, at, most: terms[j].placed(outline.rows, math.exp(at), most))
        self._height = cache(lambda *placed: height(held(build(placed))))
        priors = [outline.hyperparameters[i].prior for i in outline.width_places]
        self._typical = np.log([term.typical or 1.0 for term in terms])
        # Below about the gap between neighbouring points, a kernel is only more noise.
        gaps = [-math.log(4 * len(outline.rows)) / len(term.space.centre) - 1 for term in terms]
        ends = np.array(
            [self._typical + np.maximum(gaps, _NARROWEST), self._typical + _WIDEST_RUNG * _RUNG]
        )
        self._bounds = []
        for prior, (low, high) in zip(priors, ends.T, strict=True):
            assert prior is not None
            if prior.kind == "given" and prior.centre > 0:
                low, high = (
                    min(low, math.log(prior.centre) - 1),
                    max(high, math.log(prior.centre) + 1),
                )
            with np.errstate(divide="ignore"):
                support = np.log(prior.bounds) + np.array([1e-9, -1e-9])
            self._bounds.append(np.clip([low, high], *support))

    def run(self) -> tuple[Array, tuple[WidthProfile, ...]]:
        """Return the logs of the best widths, and what was seen of each."""
        point = np.clip(self._typical, *np.transpose(self._bounds))
        count, plausible, sds = len(point), {}, {}
        turns = [*range(count), *range(count - 1)]
        with progress_bar(2 * len(turns), "Learning widths") as bar:
            for j in turns:
                plausible[j] = self._scan(point, j)
                bar.update()
            for j in turns:
                sds[j] = self._climb(point, j)
                bar.update()
        return point, tuple(WidthProfile(sds[j], (point[j], *plausible[j])) for j in range(count))

    def centres_needed(self, peak: Array, j: int, narrow: float) -> int | None:
        """Count the directions that the data can see, at the mode and at a narrower width."""
        counts = [_FEWEST_CENTRES]
        for at in (peak[j], narrow):
            point = np.where(np.arange(len(peak)) == j, at, peak)
            linear = held(self._build([self._placed(i, x, None) for i, x in enumerate(point)]))
            if not (mode := _rough_mode(linear)):
                return None
            with computing(linear.latent.dense_size):
                edf = mode.marginal.degrees_of_freedom(
                    mode.marginal.conditional(mode.expansion.point)
                )
            own = (
                each
                for each in self._outline.nonlinear
                if each.width_place == linear.width_places[j]
            )
            counts += [int(np.sum(edf[linear.latent.labels == each.label] > _SEEN)) for each in own]
        return int(_CENTRES_PER_DIRECTION * max(counts))

    def _scores(self, point: Array, j: int, at: float, most: int | None) -> tuple[float, float]:
        """Return the log density for `map()` and for `sample()`, with width j moved."""
        point = np.where(np.arange(len(point)) == j, at, point)
        value = self._height(*(self._placed(i, x, most) for i, x in enumerate(point)))
        for_map, for_sample = (log_prior(self._outline, point, each) for each in (False, True))
        return value + for_map, value + for_sample

    def _scan(self, point: Array, j: int) -> list[float]:
        """Move width j to its best rung, and return the rungs that the posterior allows."""
        low, high = self._bounds[j]
        rungs, scores = np.linspace(high, low, 2 + int((high - low) / _RUNG)), []
        for rung in rungs:
            scores.append(self._scores(point, j, rung, _SCAN_CENTRES))
            is_crowded = self._placed(j, rung, _SCAN_CENTRES).width >= _SCAN_CENTRES
            recent = [score for score, _ in scores[-2:]]
            if is_crowded and max(recent) < max(scores)[0] - _HOPELESS:
                break
        for_map, for_sample = np.transpose(scores)
        if np.isfinite(for_map.max()):
            point[j] = rungs[for_map.argmax()]
        return rungs[: len(scores)][for_sample > for_sample.max() - WINDOW].tolist()

    def _climb(self, point: Array, j: int) -> float:
        """Move width j to its mode by ever closer parabolas, and return the sd of its log."""
        low, high = self._bounds[j]
        score, sd = cache(lambda at: self._scores(point, j, at, None)[0]), 1.0
        for step in _CLIMB_STEPS:
            step = min(step, (high - low) / 4)
            start, moves = float(np.clip(point[j], low + step, high - step)), 0
            while True:
                places = [start + step * (moves + side) for side in (-1, 0, 1)]
                below, middle, above = values = [score(place) for place in places]
                side = int(np.argmax(values)) - 1 if middle < max(values) else 0
                if not side or not low <= start + step * (moves + 2 * side) <= high:
                    break
                moves += side
            point[j] = places[1 + side]
            if not side and np.isfinite(values).all() and (bend := 2 * middle - below - above) > 0:
                point[j] += step * (above - below) / (2 * bend)
                sd = min(1.0, step / math.sqrt(bend))
        return sd
