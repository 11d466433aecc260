"""The weights of an average."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice
from bayesfound.learners.comparison import Fits, loo_scores, require_one_measure
from bayesfound.learners.simplex import stack_any, stack_densities, stack_squares
from bayesfound.results.fits.posterior import Posterior
from bayesfound.results.prediction import losses
from bayesfound.results.prediction.forecaster import Forecaster
from bayesfound.results.prediction.losses import Loss


def choose_weights(fits: Fits, weights: object, loss: Loss | None) -> tuple[Array, str]:
    """Return the weights in the fits' order, and a few words on where they come from."""
    if loss is not None and not (isinstance(weights, str) and weights == "stacking"):
        raise BayesfoundError("loss chooses the weights by stacking. Remove it, or the weights.")
    if isinstance(weights, Mapping | pd.Series):
        return _given(fits, dict(weights)), "as given"
    require_choice("weights", weights, ("stacking", "evidence", "equal"))
    if weights == "equal":
        return np.full(len(fits), 1 / len(fits)), "equal"
    if weights == "evidence":
        return _by_evidence(fits), "by evidence"
    if loss is None:
        return stack_densities(loo_scores(fits)[1]), "by stacking leave-one-out densities"
    return _by_loss(fits, loss), "by stacking held-out predictions"


def leader(fits: Fits) -> Forecaster:
    """Return the fit whose form of prediction the others take: a classifier if there is one."""
    return max(fits.values(), key=lambda fit: (bool(fit._response.classes), fit._has_probabilities))


def label_order(lead: Forecaster, fit: Forecaster) -> Array:
    """Return the place among a fit's labels of each of the leader's, if both have labels."""
    if lead._labels is None or fit._labels is None:
        return np.zeros(0, int)
    order = np.arange(len(lead._labels))
    order[lead._codes(lead._rows)] = fit._codes(fit._rows)
    # An outcome that training never had is the other one of two.
    return order if len(set(order)) == len(order) else np.array([1, 0])


def in_terms_of(lead: Forecaster, fit: Forecaster, order: Array) -> Callable[[Array], Array]:
    """Return the map from a fit's means, (classes or 1, ...), to the leader's."""
    if not lead._response.classes:
        return np.asarray
    if not fit._response.classes and (fit._labels is None or len(fit._labels) > 2):
        text = fit._response.expression.text
        raise BayesfoundError(
            f"Some fits take {text} as classes and others as a number. Use classifiers only; for "
            f"knn() and local(), write the response as C({text})."
        )
    return partial(_chances, fit, order[int(lead._response.family.response == "event") :])


def _chances(fit: Forecaster, order: Array, means: Array) -> Array:
    return fit._as_chances(means)[order]


def _given(fits: Fits, given: Mapping[object, object]) -> Array:
    if given.keys() != fits.keys():
        raise BayesfoundError(
            f"The weights are for {listing(given)}, and the fits are {listing(fits)}. "
            "Give one for each."
        )
    values = np.asarray(
        pd.to_numeric(pd.Series([given[name] for name in fits]), errors="coerce"), float
    )
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise BayesfoundError("The weights must be numbers of at least 0, and not all 0.")
    return values / values.sum()


def _by_evidence(fits: Fits) -> Array:
    require_one_measure(fits)
    values = []
    for name, fit in fits.items():
        if not isinstance(fit, Posterior):
            raise BayesfoundError(
                f"{name!r} is not a posterior, so it has no evidence. Use sample(), or stacking."
            )
        try:
            values.append(fit.log_evidence())
        except BayesfoundError as error:
            raise BayesfoundError(f"{name!r} has no evidence. {error}") from error
    return special.softmax(values)


def _by_loss(fits: Fits, loss: Loss) -> Array:
    """Classifiers are stacked on the squared error of their probabilities, whatever the loss.

    A count of mistakes is flat almost everywhere, and good probabilities serve any costs.
    """
    lead, kind = leader(fits), losses.kind_of(loss)
    response, rows = lead._response, lead._rows
    if kind in ("zero_one", "table") and lead._labels is None:
        raise BayesfoundError(
            f"That loss is for classes, and {response.expression.text} is a number with many "
            "values. Stack with 'squared', 'absolute' or a function."
        )
    if isinstance(loss, pd.DataFrame) and lead._labels is not None:
        losses.cost_table(loss, lead._labels, None)
    restaters = {fit: in_terms_of(lead, fit, label_order(lead, fit)) for fit in fits.values()}
    predictions = np.stack([restaters[fit](fit.held_out()) for fit in fits.values()], -1)
    is_finite = np.isfinite(predictions).all(axis=(0, 1))
    if not is_finite.all():
        names = [name for name, is_good in zip(fits, is_finite, strict=True) if not is_good]
        raise BayesfoundError(
            f"{listing(names)} cannot predict some rows from the others. Simplify it, widen its "
            "bandwidth, or leave it out."
        )
    response.require_uncensored("Stacking under a loss")
    truth, counts = response.targets(rows), response.counts(rows)
    errors = (predictions - truth[..., None]).reshape(-1, len(fits))
    squares = stack_squares(errors, np.tile(counts, len(truth)))
    if kind == "squared" or lead._classifies(loss):
        return squares
    function = losses.on_arrays(loss)
    starts = np.vstack([squares, np.eye(len(fits))])
    return stack_any(lambda weights: counts @ function(truth[0], predictions[0] @ weights), starts)
