"""What rows that come a part at a time have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pandas as pd

from bayesfound.data.sources import Source, require_columns
from bayesfound.data.text import Spelling

FEW_VALUES = 2**23


class Partitions(ABC):
    """`names` are the columns on offer. If `is_strict`, the user wants them never read whole."""

    names: list[str]
    is_strict: bool
    spelling: Spelling | None = None

    def require(self, names: Collection[str]) -> None:
        require_columns(names, self.names)

    def is_few(self, values: int) -> bool:
        """Whether so many values are better held in memory."""
        return not self.is_strict and values <= FEW_VALUES

    def keep(self, names: Sequence[str]) -> None:
        """Get ready for passes that read only these columns."""
        self.require(names)

    @abstractmethod
    def holds_floats(self, name: str) -> bool: ...

    @abstractmethod
    def fold[Result](
        self,
        function: Callable[[int, Source], Result | None],
        merge: Callable[[Result, Result], Result],
        names: Sequence[str],
        task: str | None,
    ) -> Result | None:
        """Merge, in order, what `function` makes of each part's number and its columns `names`.

        Empty parts, and results that are None, are passed over.
        """


def named_source(frame: pd.DataFrame, stored: dict[str, Any]) -> Source:
    """Give columns the formula's names. One that is not among them is a level of the index."""
    columns = {
        name: (frame[own] if own in frame.columns else frame.index.get_level_values(own)).array
        for name, own in stored.items()
    }
    return Source(pd.DataFrame(columns, frame.index, copy=False), list(stored))


def merged[Result](
    merge: Callable[[Result, Result], Result], left: Result | None, right: Result | None
) -> Result | None:
    return right if left is None else left if right is None else merge(left, right)
