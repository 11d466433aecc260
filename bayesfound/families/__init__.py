"""Response distributions. A new one is a module here and an entry in `FAMILIES`."""

from collections.abc import Callable

from bayesfound.errors import require_choice
from bayesfound.families.base import Family
from bayesfound.families.gaussian import Gaussian

FAMILIES: dict[str, Callable[..., Family]] = {"gaussian": Gaussian}


def get_family(name: str, link: str | None) -> Family:
    require_choice("family", name.lower() if isinstance(name, str) else name, FAMILIES)
    build = FAMILIES[name.lower()]
    return build() if link is None else build(link)
