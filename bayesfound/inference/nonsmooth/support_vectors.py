"""The support vector machine: a loss with corners and one kernel, solved through the dual.

That needs no columns, and is exact for any number of rows.
"""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.runtime import progress_bar
from bayesfound.inference.folds import HELD_OUT_FOLDS, folds, without
from bayesfound.inference.nonsmooth.dual import solve_dual
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.kernels import kernel_times
from bayesfound.model.assembly import Assembled
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import with_terms
from bayesfound.terms.dictionary import Kernel, kernels_in


def is_svm(model: Assembled | LatentModel) -> bool:
    """Whether the only term is an exact kernel with its width and λ given."""
    family = model.response.family
    design = model.designs[0] if isinstance(model, Assembled) else model.predictors[0].design
    exact = [t for t in kernels_in(design.parts) if not (t.typical or t.most) and t.lam]
    is_alone = exact == design.parts != [] and exact[0].lam != np.inf
    return is_alone and family.has_corner and not family.parameters


def svm_mode(model: LatentModel) -> tuple[LatentModel, Array, Array]:
    """Return the model whose one column is the fitted function, its latent vector, and the edf."""
    layout, (term, points) = model.layouts[0], _kernel(model)
    weights, level, on_margin = _solve(model, term, points, 1.0)
    used = np.flatnonzero(weights)
    fitted = with_terms(model, {0: [term.through(term.reach * points[used], weights[used])]})
    latent = np.linalg.lstsq(layout.to_weights, [level, 1] - layout.base_weights)[0]
    edf = np.ones(model.latent.size)
    edf[-1] = max(0, on_margin - model.latent.size + 1)
    return fitted, latent, edf


def svm_held_out(model: LatentModel) -> Array:
    """Return each training row's predictor from the other folds, shape (1, rows)."""
    (term, points), result = _kernel(model), model.predictors[0].design.offset(model.rows)
    for fold in folds(model, HELD_OUT_FOLDS):
        weights, level, _ = _solve(model, term, points, without(fold))
        used = np.flatnonzero(weights)
        result[fold] += level + kernel_times(points[fold], points[used], weights[used])
    return result[None]


def _kernel(model: LatentModel) -> tuple[Kernel, Array]:
    (term,) = kernels_in(model.predictors[0].design.terms)
    return term, term.inputs(model.rows) / term.reach


def _solve(
    model: LatentModel, term: Kernel, points: Array, shares: Array | float
) -> tuple[Array, float, int]:
    """Return the rows' weights, the intercept, and how many rows lie exactly on the margin."""
    layout, rows, response = model.layouts[0], model.rows, model.response
    assert term.lam is not None
    corners = model.family.corners(response.observed(rows), response.precisions(rows), np.zeros(0))
    lower, upper = np.array(corners[1:]) * shares * response.weights(rows) / term.lam
    mean, variance = layout.base_weights[0], 0.0
    if model.latent.size > 1:
        slope, (centre, precision) = (
            layout.to_weights[0, 0],
            UnconstrainedSpace(model, False).normal_priors,
        )
        mean += slope * centre[0]
        variance = term.lam * slope**2 / precision[0] if precision[0] else np.inf
    targets = corners.targets - model.predictors[0].design.offset(rows)
    with progress_bar(None, "Finding the margin") as bar:
        solution = solve_dual(points, targets, lower, upper, (mean, variance), bar.update)
    if not solution:
        raise BayesfoundError(
            f"The solver for {term.label} did not settle, as happens when lam is tiny and the "
            "classes overlap. Raise lam, or give k= to use a solver of limited rank."
        )
    return *solution, int(((solution[0] > lower) & (solution[0] < upper)).sum())
