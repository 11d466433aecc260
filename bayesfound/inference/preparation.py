"""What comes between a formula and a fit: kernels' centres and widths, and a first rough fit."""

from contextlib import nullcontext
from functools import cached_property

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import computing, quietly
from bayesfound.inference.laplace.prior_conflict import resolve_prior_conflict
from bayesfound.inference.nonlinear.copies import specify_despite_copies
from bayesfound.inference.nonsmooth.support_vectors import is_svm
from bayesfound.model.assembly import Assembled
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.specification import build_model


class Prepared:
    """`outline` describes the model, and serves `map()`. `model` has every column.

    They differ only for a support vector machine, whose mode needs none of its thousands.
    """

    def __init__(self, assembled: Assembled, priors: object, progress: bool) -> None:
        self._arguments = assembled, priors, progress
        self.mode_start: Array | None = None
        if is_svm(assembled):
            with computing(0):
                self.outline = build_model(assembled, priors)
        else:
            self.outline, self.mode_start = self.with_start

    @property
    def model(self) -> LatentModel:
        return self.with_start[0]

    @cached_property
    def with_start(self) -> tuple[LatentModel, Array | None]:
        """The model, and a latent vector near its mode if one was found."""
        assembled, priors, progress = self._arguments
        with nullcontext() if progress else quietly():
            model = specify_despite_copies(assembled, priors)
        if is_svm(model):
            return model, None
        with computing(model.latent.dense_size, progress):
            return resolve_prior_conflict(model)
