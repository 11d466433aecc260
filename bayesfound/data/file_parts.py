"""Parquet and text files, a block of rows at a time."""

import os
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import pandas as pd
import pyarrow as pa

from bayesfound.data.delimited import Delimited
from bayesfound.data.files import File, reading
from bayesfound.data.partitions import Partitions, merged, named_source
from bayesfound.data.sheets import header_names, without_total
from bayesfound.data.sources import Source
from bayesfound.errors import BayesfoundError, listing
from bayesfound.numerics.runtime import in_parallel, progress_bar

LARGE_TEXT = 2**26  # Bytes.
PART_ROWS, _PART_VALUES = 2**17, 2**22


class FileParts(Partitions):
    """Parts that this process reads in turn, and works on with every core."""

    length: int

    def fold[Result](
        self,
        function: Callable[[int, Source], Result | None],
        merge: Callable[[Result, Result], Result],
        names: Sequence[str],
        task: str | None,
    ) -> Result | None:
        count = -(-self.length // self._part_rows)
        results = in_parallel(
            lambda part: function(*part), enumerate(self.each(names)), task, count
        )
        return reduce(partial(merged, merge), results, None)

    @abstractmethod
    def each(self, names: Sequence[str]) -> Iterator[Source]: ...

    @property
    def _part_rows(self) -> int:
        return min(PART_ROWS, max(1024, _PART_VALUES // len(self.names)))

    def _frames(self, file: Any, columns: list[str]) -> Iterator[pd.DataFrame]:
        import pyarrow.parquet as pq

        # Unbuffered, Arrow would read each row group whole, however large.
        with pq.ParquetFile(file, pre_buffer=False, buffer_size=2**18) as parquet:
            for batch in parquet.iter_batches(
                self._part_rows, columns=columns, use_pandas_metadata=True, use_threads=False
            ):
                yield batch.to_pandas(use_threads=False, split_blocks=True)


class ParquetParts(FileParts):
    """A Parquet file, or a folder of them whose subfolders may name further columns."""

    def __init__(self, file: File, wanted: Collection[str], optional: Collection[str]) -> None:
        import pyarrow.dataset as ds

        self._path, self.is_strict = file.location.absolute(), bool(file.stream)
        with reading(self._path):
            hive = ds.HivePartitioning.discover(infer_dictionary=True)
            dataset = ds.dataset(self._path, partitioning=hive if self._path.is_dir() else None)
            self._keys = {
                each.path: ds.get_partition_keys(each.partition_expression)
                for each in dataset.get_fragments()
            }
            self.length, self._stamps = dataset.count_rows(), self._stamped()
            self._schema = dataset.schema
            index = (self._schema.pandas_metadata or {}).get("index_columns", [])
            stored = [name for name in self._schema.names if name in wanted or name not in index]
            self._index = pd.RangeIndex(self.length)
            for own in (each for each in index if isinstance(each, dict)):
                given = pd.RangeIndex(own["start"], own["stop"], own["step"], name=own["name"])
                self._index = given if len(given) == self.length else self._index
        stored += [self._index.name] * (self._index.name in set(wanted).difference(stored))
        self.names = header_names(stored, [*wanted, *optional])
        self._stored = dict(zip(self.names, stored, strict=True))

    def holds_floats(self, name: str) -> bool:
        own = self._stored[name]
        return own in self._schema.names and pa.types.is_floating(self._schema.field(own).type)

    def each(self, names: Sequence[str]) -> Iterator[Source]:
        stored, start = {name: self._stored[name] for name in names}, 0
        with reading(self._path):
            self._require_unchanged()
            for path, keys in self._keys.items():
                for frame in self._frames(path, [x for x in stored.values() if x not in keys]):
                    if isinstance(frame.index, pd.RangeIndex):
                        frame.index = self._index[start : start + len(frame)]
                    start += len(frame)
                    for key in keys.keys() & set(stored.values()):
                        frame[key] = pd.Categorical([keys[key]]).repeat(len(frame))
                    if absent := set(stored.values()).difference(frame.columns, frame.index.names):
                        raise BayesfoundError(f"{path} has no column {listing(absent)}. Add it.")
                    yield named_source(frame, stored)
            self._require_unchanged()

    def _stamped(self) -> list[tuple[int, int]]:
        return [(found.st_size, found.st_mtime_ns) for found in map(os.stat, self._keys)]

    def _require_unchanged(self) -> None:
        if self._stamped() != self._stamps:
            raise BayesfoundError(
                f"{self._path} has changed since the model was made, and a streamed model reads it "
                "again at each pass. Make the model again."
            )


class TextParts(FileParts):
    """Delimited text. It is parsed once, and the cells that are read go to a temporary file."""

    def __init__(self, file: File, wanted: Collection[str], optional: Collection[str]) -> None:
        self._file, self.is_strict = file, bool(file.stream)
        with reading(file.location):
            self._text = Delimited.open(file.location, wanted)
        self.names = header_names(filter(None, self._text.header), [*wanted, *optional])

    def keep(self, names: Sequence[str]) -> None:
        import pyarrow.parquet as pq

        self.require(names)
        places = [self.names.index(name) for name in names]
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115  It has no name, so it never outlives us.
        weakref.finalize(self, self._copy.close)
        fields = [(str(j), pa.large_string()) for j in range(len(names))]
        schema = pa.schema([("line", pa.int64()), *fields])

        def write(blocks: Iterator[pd.DataFrame]) -> None:
            self.length, self.spelling = 0, None
            self._copy.seek(0)
            self._copy.truncate()
            options = {"use_dictionary": False, "compression": "none", "write_statistics": False}
            bar = progress_bar(None, "Reading the file")
            with pq.ParquetWriter(self._copy, schema, **options) as writer, bar:
                for cells in without_total(blocks):
                    self.spelling = self.spelling or self._file.spelling(
                        cells, self._text.separator
                    )
                    columns = [cells.index, *(cells.iloc[:, place] for place in places)]
                    writer.write_table(pa.table(list(map(pa.array, columns)), schema=schema))
                    self.length += len(cells)
                    bar.update()
            self._copy.flush()

        with reading(self._file.location):
            self._text.read(write)
        # Arrow locks this one object around each read, so passes can overlap.
        self.names, self._shared = list(names), pa.PythonFile(self._copy, "r")

    def holds_floats(self, name: str) -> bool:
        return False

    def __reduce__(self) -> NoReturn:
        raise BayesfoundError(
            "A model of a streamed text file cannot be pickled. Use fit.save(), a Parquet file, or "
            "bf.File(path, stream=False)."
        )

    def each(self, names: Sequence[str]) -> Iterator[Source]:
        stored = [str(self.names.index(name)) for name in names]
        for frame in self._frames(self._shared, ["line", *stored]):
            cells = frame.set_index("line")[stored].set_axis(names, axis=1)
            yield Source(cells, list(names), self.spelling, keeps_lines=True)


def open_parts(
    file: File, wanted: Collection[str], optional: Collection[str] = ()
) -> FileParts | None:
    """Return the file in parts, or None if it is to be read whole."""
    if file.stream is False:
        return None
    if file.format == "workbook":
        if file.stream:
            raise BayesfoundError("A workbook cannot be streamed. Save it as Parquet or CSV.")
        return None
    with reading(file.location):
        size = file.location.stat().st_size
    if file.format == "text":
        return TextParts(file, wanted, optional) if file.stream or size > LARGE_TEXT else None
    parts = ParquetParts(file, wanted, optional)
    return None if parts.is_few(parts.length * len(parts.names)) else parts
