"""The records that a saved fit is made of. Loading can make nothing else.

A record's kind and its fields' names are the file format, and are written out where it is
declared. So a class or an argument can be renamed, and the file stays as it is.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Schema(NamedTuple):
    """`fields` maps names in the file to arguments of `make`, and `derived` to attributes."""

    kind: str
    make: Any
    fields: Mapping[str, str]
    derived: Mapping[str, str]


SCHEMAS: dict[str, Schema] = {}


def record[Make](kind: str, fields: str = "", derived: str = "") -> Callable[[Make], Make]:
    """Let a class's instances, or a function, be saved.

    Names are separated by spaces, and ``name=argument`` gives one that differs in the code. Values
    come from the attributes, or from ``_stored()`` if there is one. `derived` lists cached
    properties that need the training rows, which a file may lack.
    """

    def names(listed: str) -> dict[str, str]:
        return {each.partition("=")[0]: each.rpartition("=")[2] for each in listed.split()}

    def register(make: Make) -> Make:
        if kind in SCHEMAS and SCHEMAS[kind].make.__module__ != make.__module__:
            raise TypeError(f"Two records are of the kind {kind!r}.")
        SCHEMAS[kind] = Schema(kind, make, names(fields), names(derived))
        return make

    return register
