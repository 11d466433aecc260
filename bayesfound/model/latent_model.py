"""The latent Gaussian model: x ~ N(0, Q(θ)⁻¹), and rows that see x through linear predictors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.data.table import Table, Withheld
from bayesfound.families.base import Family
from bayesfound.linalg.columns import Columns
from bayesfound.model.coordinates import Coefficients, Coordinates, Part
from bayesfound.model.layout import Layout
from bayesfound.model.model_matrix import ModelMatrix
from bayesfound.model.moments import LeastSquares, sums_of_squares
from bayesfound.model.predictor import Predictor
from bayesfound.model.response import Response
from bayesfound.model.runs import IndexedRun, NonlinearRun, PenalisedRun, WidthProfile
from bayesfound.model.term_names import TermNames
from bayesfound.model.training import TrainingColumns
from bayesfound.priors.hyperparameters import Hyperparameter, Supports

WIDTH_LABEL = "default"
_BLOCK_ROWS_PER_EFFECT = 4


@record(
    "model",
    "formulas response rows predictors layouts hyperparameters penalised indexed lams count "
    "notes nonlinear width_profiles",
    derived="information",
)
@dataclass(frozen=True, eq=False)
class LatentModel:
    """`hyperparameters` lists the family's free parameters first.

    `lams` has each penalty's λ if it was given, None if it is learned, and NaN if it has none.
    """

    formulas: tuple[str, ...]
    response: Response
    rows: Table
    predictors: tuple[Predictor, ...]
    layouts: tuple[Layout, ...]
    hyperparameters: tuple[Hyperparameter, ...]
    penalised: tuple[PenalisedRun, ...]
    indexed: tuple[IndexedRun, ...]
    lams: Mapping[str, float | None]
    count: float  # Of observations.
    notes: tuple[str, ...]
    nonlinear: tuple[NonlinearRun, ...]
    width_profiles: tuple[WidthProfile, ...] = ()  # One for each of `width_places`.

    @property
    def family(self) -> Family:
        return self.response.family

    @cached_property
    def parts(self) -> list[Part]:
        """Each predictor, with its layout and its run of the latent vector."""
        ends = accumulate((layout.size for layout in self.layouts), initial=0)
        runs = (slice(*pair) for pair in pairwise(ends))
        return list(zip(self.predictors, self.layouts, runs, strict=True))

    @cached_property
    def latent(self) -> Coordinates:
        return Coordinates(self.parts, self.penalised, self.indexed)

    @cached_property
    def coef(self) -> Coefficients:
        return Coefficients(self.parts, int(self.family.has_baseline))

    @cached_property
    def terms(self) -> TermNames:
        return TermNames(self.predictors, self.response)

    @cached_property
    def matrix(self) -> ModelMatrix:
        return ModelMatrix(self.parts, self.indexed, [each.label for each in self.nonlinear])

    @cached_property
    def least_squares(self) -> LeastSquares:
        return LeastSquares(self.predictors[0], self.layouts[0], self.count)

    @cached_property
    def information(self) -> Array:
        """Each latent coordinate's weighted sum of squares over the training rows."""
        return sums_of_squares(self.parts, self.indexed, self.latent.size, self.response, self.rows)

    @cached_property
    def groups(self) -> list[IndexedRun]:
        """The indexed terms whose effects are a sample from a population."""
        return [each for each in self.indexed if each.term.is_population]

    @cached_property
    def series(self) -> list[IndexedRun]:
        """The other indexed terms, whose effects depend on each other, as the noise's might."""
        return [each for each in self.indexed if not each.term.is_population]

    @property
    def gaussian_runs(self) -> list[PenalisedRun | IndexedRun]:
        """Every run of the latent vector whose prior has hyperparameters."""
        return [*self.penalised, *self.indexed]

    @cached_property
    def supports(self) -> Supports:
        return Supports.of([hyper.support for hyper in self.hyperparameters])

    def shown(self, hyperparameters: Array) -> Array:
        """Restate the hyperparameters, on the last axis, in the data's own terms."""
        return self.singly_shown(self.jointly_shown(hyperparameters))

    def thresholds(self, latent: Array, hyperparameters: Array) -> Array:
        """Return the family's, such as an ordinal's cuts. All three are on the last axis."""
        return self.family.thresholds(
            self.coef.intercept(latent), np.moveaxis(hyperparameters, -1, 0)
        )

    def jointly_shown(self, hyperparameters: Array) -> Array:
        """Restate those that depend on each other, such as the sds of centred effects."""
        return _restated(self.groups, hyperparameters)

    def singly_shown(self, hyperparameters: Array) -> Array:
        """Restate each of the rest by a rising function, which maps an interval's ends too."""
        return _restated(self.series, hyperparameters)

    @cached_property
    def width_places(self) -> list[int]:
        """Which of `hyperparameters` are the widths of kernels."""
        return [i for i, hyper in enumerate(self.hyperparameters) if hyper.kind == "width"]

    @cached_property
    def network_places(self) -> list[int]:
        """Which of `hyperparameters` govern the weights of a network that is not held."""
        runs = [each.latent for each in self.nonlinear if not each.is_radial]
        return [block.hyperparameters[0] for block in self.penalised if block.latent in runs]

    @cached_property
    def has_network(self) -> bool:
        return any(not t.is_linear for each in self.predictors for t in each.design.terms)

    @cached_property
    def sparse(self) -> list[PenalisedRun]:
        return [block for block in self.penalised if block.sparsity]

    def dispersion(self, hyperparameters: AnyArray) -> AnyArray:
        """Return the φ that λ is relative to, from the hyperparameters along the first axis."""
        return hyperparameters[0] ** self.family.noise_power if self.family.noise_power else 1.0

    @cached_property
    def without_rows(self) -> LatentModel:
        """What a worker on another machine needs."""
        return replace(self, rows=Withheld(self.rows.types, len(self.rows)))

    @cached_property
    def blocks(self) -> TrainingColumns:
        # Each block makes sums as large as the groups' cross-products, and must repay that.
        rows = max(
            self.predictors[0].design.block_rows,
            _BLOCK_ROWS_PER_EFFECT * (self.latent.size - self.latent.width),
        )
        return TrainingColumns(self.rows, self.matrix.columns, self.latent.width, rows)

    @property
    def training(self) -> Columns:
        """The predictors of every training row, for the engines that need them all at once."""
        return self.blocks.whole

    @property
    def is_collapsible(self) -> bool:
        """Whether, under normal priors, the coefficients are Gaussian given θ."""
        return self.family.is_quadratic and not self.sparse

    @property
    def is_reduced(self) -> bool:
        """Whether the triangular factor holds all that the likelihood needs."""
        return self.family.is_quadratic and not self.indexed and not self.has_network

    def typical_coefficient(self, coordinate: int) -> float:
        """The value at which a latent coordinate moves its predictor by one `spread`."""
        size = float(np.sqrt(self.information[coordinate]) / self.predictors[0].factor[0, 0])
        return self.latent.spreads[coordinate] / (size or 1)


def _restated(runs: Sequence[IndexedRun], hyperparameters: Array) -> Array:
    shown = hyperparameters.copy()
    for each in runs:
        shown[..., list(each.hyperparameters)] = each.prior.shown(each.own(hyperparameters))
    return shown
