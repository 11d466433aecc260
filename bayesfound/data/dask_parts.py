"""The partitions of a Dask DataFrame."""

import pickle
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from itertools import batched
from typing import Any

import pandas as pd

from bayesfound.base.runtime import as_worker
from bayesfound.data.partitions import Partitions, merged, named_source
from bayesfound.data.sources import Source

_FAN_IN = 8


class DaskParts(Partitions):
    """Each pass is a graph for whichever scheduler the user has set, which redoes what is lost."""

    is_strict = True

    def __init__(self, frame: Any, wanted: Collection[str]) -> None:
        self._frame = frame.copy()
        self._stored = {str(name): name for name in frame.columns}
        self.names = list(map(str, frame.columns))
        if frame.index.name in wanted and frame.index.name not in self.names:
            self.names.append(frame.index.name)

    def holds_floats(self, name: str) -> bool:
        return name in self._stored and self._frame.dtypes[self._stored[name]].kind == "f"

    def fold[Result](
        self,
        function: Callable[[int, Source], Result | None],
        merge: Callable[[Result, Result], Result],
        names: Sequence[str],
        task: str | None,
    ) -> Result | None:
        import cloudpickle
        from dask import delayed

        stored = {name: self._stored.get(name, name) for name in names}
        parts = self._frame[[self._stored[name] for name in names if name in self._stored]]
        # As bytes they go into the graph once, and each task gets a copy of its own.
        work = delayed(cloudpickle.dumps((function, merge, stored)))
        results = [delayed(_on_worker)(work, i, part) for i, part in enumerate(parts.to_delayed())]
        while len(results) > 1:
            groups = batched(results, _FAN_IN, strict=False)
            results = [delayed(_merged_on_worker)(work, *group) for group in groups]
        return results[0].compute()


def _on_worker(work: bytes, number: int, frame: pd.DataFrame) -> Any:
    with as_worker():
        function, _, stored = pickle.loads(work)
        return function(number, named_source(frame, stored)) if len(frame) else None


def _merged_on_worker(work: bytes, *results: Any) -> Any:
    with as_worker():
        return reduce(partial(merged, pickle.loads(work)[1]), results)
