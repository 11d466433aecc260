"""The names that reach a model's terms, and the data columns that those read."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from bayesfound.base.names import resolve
from bayesfound.formula.expressions import columns_in
from bayesfound.model.predictor import Predictor
from bayesfound.model.response import Response


@dataclass(frozen=True, eq=False)
class TermNames:
    predictors: Sequence[Predictor]
    response: Response

    def find(self, names: str | Iterable[str], argument: str) -> frozenset[str]:
        """Return the model-wide labels of the terms that the user names."""
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        found = (resolve(name, self._spellings[0], argument) for name in listed)
        return frozenset(label for name in found for label in self._spellings[1][name])

    @property
    def spellings(self) -> dict[str, str]:
        """Every name that reaches a term, with the term's own."""
        return self._spellings[0]

    @cached_property
    def _spellings(self) -> tuple[dict[str, str], dict[str, list[str]]]:
        meanings: dict[str, list[str]] = {}
        for predictor in self.predictors:
            for name, labels in predictor.design.spellings.items():
                for spelling in predictor.spellings(name):
                    meanings.setdefault(spelling, []).extend(map(predictor.named, labels))
        names = {name: " + ".join(labels) for name, labels in meanings.items()}
        return names, {names[name]: labels for name, labels in meanings.items()}

    def variables(self, exclude: Collection[str] = (), levels: bool = True) -> tuple[str, ...]:
        """Return the data columns that the predictors read."""
        read = (p.design.variables(p.own(exclude), levels) for p in self.predictors)
        return tuple(dict.fromkeys(name for names in read for name in names))

    @cached_property
    def reads(self) -> dict[str, tuple[str, ...]]:
        """The data columns that each term reads, by its model-wide label."""
        return {
            predictor.named(label): names
            for predictor in self.predictors
            for label, names in predictor.design.reads().items()
        }

    @cached_property
    def factors(self) -> frozenset[str]:
        return frozenset(name for each in self.predictors for name in each.design.factors)

    @cached_property
    def group_columns(self) -> frozenset[str]:
        """The columns that only name groups, and so may hold any new label."""
        designs = [each.design for each in self.predictors]
        read = [part.variables for design in designs for part in design.parts]
        read += [columns_in(*design.offsets.values()) for design in designs]
        return self.factors.difference(*read, self.response.variables)
