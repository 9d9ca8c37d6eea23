"""The error for a name that does not exist."""

import difflib
from collections.abc import Iterable


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """An error that suggests the nearest of the `known` names, or else lists them."""
    by_folded = {option.casefold(): option for option in known}
    folded = str(name).casefold()
    nearest = difflib.get_close_matches(folded, by_folded, n=1)
    nearest = nearest or [option for option in by_folded if folded and folded in option]
    if nearest:
        hint = f"Did you mean {by_folded[nearest[0]]!r}?"
    elif by_folded:
        hint = f"Choose from: {', '.join(by_folded.values())}."
    else:
        hint = "There are none to choose from."
    return ValueError(f"Unknown {kind} {name!r}. {hint}")
