"""The error for a name that does not exist."""

import difflib
from collections.abc import Collection, Iterable

from jppo.base.errors import InputError

# The command line's help lists these, and must not wait for the modules that use them.
CLIP_MODES = ("max", "min", "clipped")
TRACKERS = {"wandb": "Weights & Biases", "mlflow": "MLflow"}
# That of the part `randomize=True`, which the command line can give again by itself.
SUITES_RANDOMIZER = "suite"


def nearest(name: object, known: Iterable[str]) -> str | None:
    """The one of the `known` names that `name` was probably meant to be."""
    by_folded = {option.casefold(): option for option in known}
    folded = str(name).casefold()
    matches = difflib.get_close_matches(folded, by_folded, n=1)
    matches = matches or [option for option in by_folded if folded and folded in option]
    return by_folded[matches[0]] if matches else None


def unknown(kind: str, name: object, known: Collection[str]) -> InputError:
    """An error that suggests the nearest of the `known` names, or else lists them."""
    if near := nearest(name, known):
        hint = f"Did you mean {near!r}?"
    else:
        hint = f"Choose from: {', '.join(known)}." if known else "There are none to choose from."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
