"""A Parquet file, or a folder of them whose subfolders may name further columns."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.arrow import as_frame, stacked

_NOT_DATA = re.compile(r"(^|/)[._][^=/]*(/|$)|\.(md|txt|json|crc)$")
_NO_KEY = "__HIVE_DEFAULT_PARTITION__"
_BUFFER_BYTES = 2**18


class Parquet:
    """`keys` has a row for each of `files`. `names` leaves out an index that is not wanted."""

    def __init__(self, path: Path, wanted: Collection[str]) -> None:
        import pyarrow.parquet as pq

        self.files = _files(path) if path.is_dir() else [path]
        footers = [
            (own.num_rows, own.schema.to_arrow_schema())
            for own in map(pq.read_metadata, self.files)
        ]
        self.length, self.schemas = sum(n for n, _ in footers), [own for _, own in footers]
        saved = self.schemas[0].pandas_metadata or {}
        folders = (file.relative_to(path).parts[:-1] for file in self.files)
        pairs = ([x.split("=", 1) for x in own if "=" in x] for own in folders)
        keys = pd.DataFrame([{unquote(k): unquote(v) for k, v in own} for own in pairs])
        kinds = {own["field_name"]: own for own in saved.get("columns", [])}
        self.keys = {name: _typed(own, kinds.get(name, {})) for name, own in keys.items()}
        index, self._index = saved.get("index_columns", []), pd.RangeIndex(self.length)
        for own in (each for each in index if isinstance(each, dict)):
            given = pd.RangeIndex(own["start"], own["stop"], own["step"], name=own["name"])
            self._index = given if len(given) == self.length else self._index
        stored = dict.fromkeys([*(name for own in self.schemas for name in own.names), *self.keys])
        self.names = [name for name in stored if name in wanted or name not in index]
        self.names += [self._index.name] * (self._index.name in set(wanted).difference(stored))

    def frames(self, names: Collection[str], rows: int | None) -> Iterator[pd.DataFrame]:
        """Yield these columns, of each file whole or so many `rows` at a time."""
        start = 0
        for i, (file, schema) in enumerate(zip(self.files, self.schemas, strict=True)):
            for table in tables(file, [name for name in names if name in schema.names], rows):
                frame = as_frame(table)
                if isinstance(frame.index, pd.RangeIndex):
                    frame.index = self._index[start : start + len(frame)]
                start += len(frame)
                for key in self.keys.keys() & set(names).difference(schema.names):
                    frame[key] = self.keys[key].take(np.full(len(frame), i))
                yield frame

    def require(self, names: Collection[str]) -> None:
        """Refuse a column that only some of the files have."""
        stored = {name for schema in self.schemas for name in schema.names}
        for file, schema in zip(self.files, self.schemas, strict=True):
            if absent := stored.intersection(names).difference(schema.names, self.keys):
                raise BayesfoundError(f"{file} has no column {listing(absent)}. Add it.")

    def whole(self) -> pd.DataFrame:
        first, *others = frames = list(self.frames(self.names, None))
        if not others:
            return first
        names = dict.fromkeys(name for frame in frames for name in frame.columns)
        frames = [frame.reindex(columns=list(names)) for frame in frames]
        columns = {name: stacked([frame[name] for frame in frames]).array for name in names}
        return pd.DataFrame(columns, first.index.append([x.index for x in others]), copy=False)


def tables(file: Any, columns: list[str], rows: int | None) -> Iterator[pa.Table]:
    import pyarrow.parquet as pq

    # Unbuffered, Arrow would read each row group whole, however large.
    with pq.ParquetFile(file, pre_buffer=False, buffer_size=_BUFFER_BYTES) as parquet:
        if rows is None:
            yield parquet.read(columns, use_pandas_metadata=True)
            return
        options = {"columns": columns, "use_pandas_metadata": True, "use_threads": False}
        yield from map(pa.table, parquet.iter_batches(rows, **options))


def _files(folder: Path) -> list[Path]:
    if (folder / "_delta_log").exists():
        raise BayesfoundError(
            f"{folder} is a Delta table, whose files may hold deleted rows. Load it and pass the "
            "table."
        )
    found = (x for x in folder.rglob("*", recurse_symlinks=True) if x.is_file())
    files = [x for x in found if not _NOT_DATA.search(x.relative_to(folder).as_posix())]
    if not files:
        raise BayesfoundError(f"The folder {folder} holds no Parquet file. Check the path.")
    # So that part.10 follows part.9.
    return sorted(files, key=lambda x: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(x)), x))


def _typed(keys: pd.Series, saved: dict[str, Any]) -> Any:
    """Folders' names are numbers if they are spelled as numbers are: 1, but not 01."""
    keys = keys.mask(keys == _NO_KEY).astype("str")
    given, was = keys.dropna(), saved.get("pandas_type")
    if was in ("unicode", "object"):
        return keys.array
    if given.isin(["true", "false"]).all():
        return keys.map({"true": True, "false": False}).astype("boolean").array
    if given.str.fullmatch(r"0|-?[1-9]\d{0,17}").all():
        keys = keys.astype("int64[pyarrow]").astype("Int64")
    elif given.str.fullmatch(r"-?(0|[1-9]\d{0,14})(\.0|\.\d*[1-9])?(e[+-]\d+)?").all():
        keys = keys.astype(float) if given.astype(float).nunique() == given.nunique() else keys
    return pd.Categorical(keys) if was == "categorical" else keys.array
