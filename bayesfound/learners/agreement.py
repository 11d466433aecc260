"""`map_vs_mcmc`: where and by how much the plug-in answer differs from the fully Bayesian one."""

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.streamed import is_far
from bayesfound.data.table import Withheld
from bayesfound.inference.summaries import error_of_total
from bayesfound.learners.comparison import require_alike
from bayesfound.programs.mode_fit import ProgramMode
from bayesfound.programs.posterior import ProgramPosterior
from bayesfound.results.fits.map_fit import MapFit
from bayesfound.results.fits.posterior import Posterior
from bayesfound.results.prediction.rows import Rows

GREATEST_SHIFT = 0.3
RATIOS = 0.85, 1.2
PREDICTIONS = "predictions"
_ROWS = 500
_MOST_CURVES = 20
_CONSTANT_SD = 1e-12  # Of the estimate.
_SAME_DATA = 1e-6  # One fit may have seen the data in float32.
_UNRELIABLE_SHARE = 0.05  # Of the rows, with a high Pareto k.
_SHIFT_ERRORS, _RATIO_ERRORS, _SCORE_ERRORS = 3, 2, 2  # Standard errors that excuse a gap.
_LEAST_SCORE_GAP = 2


@dataclass(frozen=True, eq=False, repr=False)
class Agreement:
    """How a mode compares with its posterior.

    Attributes
    ----------
    parameters
        For each one: its `mode`, its posterior `mean` and `sd`, the `shift` (mode − mean)/sd, and
        the `width_ratio` of the mode's 95% interval to the posterior's.
    curves
        For each smooth, group effect and the predictions: the root mean square `shift`, and the
        typical `width_ratio`.
    scores
        Each fit's total log predictive density `elpd`, its gap to the posterior's with the
        standard error `dse`, and for a model the root mean squared error.
    enough, verdict
        Whether the mode will do, and why.
    """

    parameters: pd.DataFrame
    curves: pd.DataFrame
    scores: pd.DataFrame
    scored_on: str
    enough: bool
    verdict: str

    def __repr__(self) -> str:
        shown = {"float_format": "{:.4g}".format, "na_rep": "", "max_rows": 40}
        tables = [own.to_string(**shown) for own in (self.parameters, self.curves) if len(own)]
        if len(self.scores):
            tables.append(
                f"Scores on {self.scored_on}\n{self.scores.round(3).to_string(na_rep='')}"
            )
        return "\n\n".join([textwrap.fill(self.verdict, 100), *tables])


def map_vs_mcmc(
    mode: MapFit | ProgramMode, post: Posterior | ProgramPosterior, data: object = None
) -> Agreement:
    """Compare ``model.map()`` with ``model.sample()``, and say whether the mode is enough.

    `data` holds rows that neither has seen, to score both on; otherwise they are scored by
    leave-one-out. For a `Program` it is a dict of keyword arguments or a tuple of positional ones.
    """
    if isinstance(mode, MapFit) and isinstance(post, Posterior):
        curves, scores, scales = *_of_models(mode, post, data), post.summary().index
        scales = scales[len(post.coef) :]
    elif isinstance(mode, ProgramMode) and isinstance(post, ProgramPosterior):
        curves, scores, scales = *_of_programs(mode, post, data), pd.Index(post._scales)
    else:
        raise BayesfoundError(
            "map_vs_mcmc takes a map() and then a sample() of one model or program, and was given "
            f"a {type(mode).__name__} and a {type(post).__name__}."
        )
    first, second = mode.summary(), post.summary()
    second = second[second["sd"] > _CONSTANT_SD * second["estimate"].abs()]
    first = first.reindex(second.index)
    parameters = pd.DataFrame(
        {"mode": first["estimate"], "mean": second["estimate"], "sd": second["sd"]}
    ).assign(**_gaps(first, second))
    curves = pd.DataFrame(curves, ["shift", "width_ratio"]).T
    # Monte Carlo error must not count against the mode.
    judged = parameters.drop(scales, errors="ignore").assign(noise=second["ess_bulk"] ** -0.5)
    reasons, caveats = _reasons(judged, curves, scores, mode)
    scored_on = "held-out rows" if data is not None else "rows left out in turn"
    if data is None and isinstance(mode, MapFit) and (mode._model.penalised or mode._model.indexed):
        scored_on += ", which flatters the MAP: its smoothing was chosen on all of them"
    enough = not reasons and not post.problems
    return Agreement(
        parameters, curves, scores, scored_on, enough, _verdict(reasons, caveats, post)
    )


def _gaps(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, Array]:
    def flat(table: pd.DataFrame, column: str) -> Array:
        return table[column].to_numpy().ravel()

    widths = [flat(own, "upper") - flat(own, "lower") for own in (first, second)]
    with np.errstate(divide="ignore", invalid="ignore"):
        shift = (flat(first, "estimate") - flat(second, "estimate")) / flat(second, "sd")
        return {"shift": shift, "width_ratio": widths[0] / widths[1]}


def _overall(first: pd.DataFrame, second: pd.DataFrame) -> tuple[float, float]:
    gaps = pd.DataFrame(_gaps(first, second))
    gaps = gaps[np.isfinite(gaps["shift"])]
    ratios = gaps["width_ratio"].dropna()
    return np.sqrt((gaps["shift"] ** 2).mean()), ratios.median() if len(ratios) else np.nan


def _of_models(mode: MapFit, post: Posterior, data: object) -> tuple[dict, pd.DataFrame]:
    if is_far(mode._rows) and is_far(post._rows):
        mode, post = mode._at_hand, post._at_hand
    model, has_rows = post._model, not any(isinstance(f._rows, Withheld) for f in (mode, post))
    if (mode._model.formulas, mode._model.family) != (model.formulas, model.family):
        raise BayesfoundError(
            "The two fits have different formulas or families. Take both from one Model, or rank "
            "them with compare()."
        )
    if has_rows:
        require_alike({"the mode": mode, "the posterior": post})
    elif data is None:
        raise BayesfoundError("A fit was saved without its rows. Pass held-out rows as data.")
    rows = Rows.observed(model, data)
    some, curves = rows.sample(_ROWS), {}
    smooths = [
        p.named(t.label) for p in model.predictors for t in p.design.terms if not t.coef_names
    ]
    for label in smooths[:_MOST_CURVES] if has_rows else ():
        curves[label] = _overall(*(fit.effect(label, kind="term") for fit in (mode, post)))
    if model.groups:
        first, second = mode.group_effects(), post.group_effects()
        for label in first.index.unique("effect"):
            curves[label] = _overall(first.loc[label], second.loc[label])
    curves[PREDICTIONS] = _overall(mode.predict(some), post.predict(some))
    if not post._has_probabilities:
        return curves, pd.DataFrame()

    if data is not None:
        densities = [fit.log_density(rows).to_numpy() for fit in (mode, post)]
        means = [np.atleast_2d(f.predict(rows)["estimate"].to_numpy().T) for f in (mode, post)]
    elif found := post._some_left_out:
        rows, densities = (
            rows.take(found.positions),
            [mode._left_out_scores()[found.positions], found.scores],
        )
        own = mode.held_out()[:, found.positions]
        means = [own / model.response.as_responses(np.ones((1, len(rows))), rows), found.means]
    else:
        return curves, pd.DataFrame()
    counts, targets = model.response.counts(rows), model.response.targets(rows)
    if model.response.is_censored:  # A censored row has no error.
        return curves, _scores(densities, counts)
    errors = [np.square(targets - model.response.as_responses(own, rows)).sum(0) for own in means]
    return curves, _scores(densities, counts).assign(rmse=np.sqrt(errors @ counts / counts.sum()))


def _of_programs(mode: ProgramMode, post: ProgramPosterior, data: Any) -> tuple[dict, pd.DataFrame]:
    if mode._bound.sites != post._bound.sites:
        raise BayesfoundError("The two fits have different sites. Take both from one Program.")
    pairs = zip(mode._observations.values(), post._observations.values(), strict=True)
    if not all(np.allclose(*pair, rtol=_SAME_DATA, atol=0, equal_nan=True) for pair in pairs):
        raise BayesfoundError("The two fits observed different data. Take both from one Program.")
    if data is None:
        first, second = mode._some_left_out, post._some_left_out
        # Draws around a joint mode can be too far from the posterior to leave rows out of.
        if not (first and second) or np.mean(first.pareto_k > first.good_k) > _UNRELIABLE_SHARE:
            return {}, pd.DataFrame()
        densities = [first.scores, second.scores]
    else:
        args, kwargs = post._new_arguments(data)
        scores = pd.concat([fit.log_density(*args, **kwargs) for fit in (mode, post)], axis=1)
        densities = list(scores.dropna(how="all").to_numpy().T)
    return {}, _scores(densities, np.ones(len(densities[0])))


def _scores(densities: list[Array], counts: Array) -> pd.DataFrame:
    gaps = densities[0] - densities[1]
    error = error_of_total(gaps, counts)
    columns = {"elpd": densities @ counts, "elpd_diff": [gaps @ counts, 0], "dse": [error, 0]}
    return pd.DataFrame(columns, ["MAP", "MCMC"])


def _reasons(
    parameters: pd.DataFrame, curves: pd.DataFrame, scores: pd.DataFrame, mode: Any
) -> tuple[list[str], list[str]]:
    """Return what counts against the mode, and the curves in which alone it falls short.

    Scales are not judged: their posteriors are skewed, and matter only through the rest.
    """
    both = pd.concat([parameters, curves[curves.index == PREDICTIONS]]).fillna({"noise": 0.0})
    shift, ratio, noise, reasons = both["shift"].abs(), both["width_ratio"], both["noise"], []
    if collapsed := getattr(mode, "collapsed", ()):
        reasons.append(f"the scale {listing(collapsed)} has collapsed to 0")
    is_far_off = shift > GREATEST_SHIFT + _SHIFT_ERRORS * noise
    if len(far := shift[is_far_off].sort_values(ascending=False)):
        reasons.append(
            f"it is off by up to {far.iloc[0]:.1f} posterior sds, for {listing(far.index, 4)}"
        )
    if len(narrow := ratio[ratio < RATIOS[0] - _RATIO_ERRORS * noise].sort_values()):
        reasons.append(
            f"its intervals are up to {1 - narrow.iloc[0]:.0%} too narrow, for "
            f"{listing(narrow.index, 4)}"
        )
    if len(wide := ratio[ratio > RATIOS[1] + _RATIO_ERRORS * noise].sort_values(ascending=False)):
        reasons.append(
            f"its intervals are up to {wide.iloc[0]:.1f} times too wide, for "
            f"{listing(wide.index, 4)}"
        )
    if ratio.isna().any():
        which = "" if ratio.isna().all() else f" for {listing(ratio.index[ratio.isna()], 4)}"
        reasons.append(f"it has no intervals{which}")
    if len(scores):
        gap, error = -scores["elpd_diff"].iloc[0], scores["dse"].iloc[0]
        if gap > max(_LEAST_SCORE_GAP, _SCORE_ERRORS * error):
            reasons.append(f"it predicts worse, by {gap:.1f} in the log score")
    is_short = (curves["shift"] > GREATEST_SHIFT) | (curves["width_ratio"] < RATIOS[0])
    return reasons, curves.index[is_short].tolist()


def _verdict(reasons: list[str], caveats: list[str], post: Posterior | ProgramPosterior) -> str:
    if post.problems:
        return f"The comparison is undecided. {post.verdict}"
    if reasons:
        return f"The MAP is not enough: {'; '.join(reasons)}. Use the posterior."
    verdict = "The MAP is enough: its estimates, intervals and predictions match the posterior's."
    if caveats:
        verdict += f" Only to read {listing(caveats, 4)} apart from the rest, use the posterior."
    return verdict
