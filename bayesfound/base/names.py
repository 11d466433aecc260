"""Matching the name of a term or parameter as the user spells it."""

import re
from collections.abc import Mapping

from bayesfound.base.errors import BayesfoundError, listing, suggestion


def resolve(name: object, known: Mapping[str, str], argument: str) -> str:
    """Return what `name` stands for, overlooking spaces, quotes, and ^ for **."""
    if isinstance(name, str):
        if name in known:
            return known[name]
        matches = {
            target for key, target in known.items() if without_spaces(key) == without_spaces(name)
        }
        if len(matches) == 1:
            return matches.pop()
    targets = dict.fromkeys(known.values())
    raise BayesfoundError(
        f"{argument} names {name!r}, which the model does not have."
        f"{suggestion(str(name), targets)} It has {listing(targets, 20)}."
    )


def without_spaces(name: str) -> str:
    return re.sub(r"[\s`'\"]", "", name).replace("^", "**")
