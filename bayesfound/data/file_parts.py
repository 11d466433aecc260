"""Parquet and text files, a block of rows at a time."""

import os
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from typing import NoReturn

import pyarrow as pa

from bayesfound.base.errors import BayesfoundError
from bayesfound.base.runtime import in_parallel, progress_bar
from bayesfound.data.arrow import saved_factors
from bayesfound.data.delimited import COMPRESSED, Delimited
from bayesfound.data.files import File, reading
from bayesfound.data.parquet import Parquet, tables
from bayesfound.data.partitions import Partitions, merged, named_source
from bayesfound.data.sheets import header_names
from bayesfound.data.sources import Source

LARGE_TEXT = 2**26  # Bytes.
_COMPRESSION = 4  # About how many times smaller compressed text is.
PART_ROWS, _PART_VALUES = 2**17, 2**22
_FEWEST_PART_ROWS = 1024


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
        return min(PART_ROWS, max(_FEWEST_PART_ROWS, _PART_VALUES // len(self.names)))


class ParquetParts(FileParts):
    def __init__(self, file: File, wanted: Collection[str], optional: Collection[str]) -> None:
        self._path, self.is_strict = file.location.absolute(), bool(file.stream)
        with reading(self._path):
            self._parquet = Parquet(self._path, wanted)
            self.length, self._stamps = self._parquet.length, self._stamped()
        self.names = header_names(self._parquet.names, [*wanted, *optional])
        self._stored = dict(zip(self.names, self._parquet.names, strict=True))

    def keep(self, names: Sequence[str]) -> None:
        self.require(names)
        self._parquet.require([self._stored[name] for name in names])

    def holds_floats(self, name: str) -> bool:
        own, schema = self._stored[name], self._parquet.schemas[0]
        is_factor = own in saved_factors(schema)
        return (
            own in schema.names and pa.types.is_floating(schema.field(own).type) and not is_factor
        )

    def each(self, names: Sequence[str]) -> Iterator[Source]:
        stored = {name: self._stored[name] for name in names}
        with reading(self._path):
            self._require_unchanged()
            for frame in self._parquet.frames(stored.values(), self._part_rows):
                yield named_source(frame, stored)
            self._require_unchanged()

    def _stamped(self) -> list[tuple[int, int]]:
        return [(found.st_size, found.st_mtime_ns) for found in map(os.stat, self._parquet.files)]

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

        options = {"use_dictionary": False, "compression": "none", "write_statistics": False}
        with reading(self._file.location), progress_bar(None, "Reading the file") as bar:
            self.length, (self.spelling, blocks) = 0, self._file.rows(self._text)
            with pq.ParquetWriter(self._copy, schema, **options) as writer:
                for cells in blocks:
                    columns = [cells.index, *(cells.iloc[:, place] for place in places)]
                    writer.write_table(pa.table(list(map(pa.array, columns)), schema=schema))
                    self.length += len(cells)
                    bar.update()
            self._copy.flush()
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
        for table in tables(self._shared, ["line", *stored], self._part_rows):
            frame = table.to_pandas(use_threads=False)
            cells = frame.set_index("line")[stored].set_axis(names, axis=1)
            yield Source(cells, list(names), self.spelling, keeps_lines=True)


def open_parts(
    file: File, wanted: Collection[str], optional: Collection[str] = ()
) -> FileParts | None:
    """Return the file in parts, or None if it is to be read whole."""
    if file.stream is False:
        return None
    if (kind := file.format) == "text":
        size = file.location.stat().st_size
        size *= _COMPRESSION if file.location.suffix.lower() in COMPRESSED else 1
        return TextParts(file, wanted, optional) if file.stream or size > LARGE_TEXT else None
    if kind != "parquet":
        if file.stream:
            raise BayesfoundError(f"{file.location} cannot be streamed. Save it as Parquet or CSV.")
        return None
    parts = ParquetParts(file, wanted, optional)
    return None if parts.is_few(parts.length * len(parts.names)) else parts
