"""The classes and functions that a saved fit may name. Loading can reach nothing else."""

from typing import Any

STORABLE: dict[str, Any] = {}


def storable[Item](item: Item) -> Item:
    """Let a class or function be saved, under its own name.

    An instance is saved as its constructor's arguments: a dataclass's or named tuple's fields, or
    what its ``stored()`` returns. The cached properties that the class lists in ``kept`` go too.
    All those names are part of the file format.
    """
    name = item.__name__  # type: ignore[attr-defined]
    if name in STORABLE and STORABLE[name].__module__ != item.__module__:
        raise TypeError(f"Two storable things are named {name}.")
    STORABLE[name] = item
    return item
