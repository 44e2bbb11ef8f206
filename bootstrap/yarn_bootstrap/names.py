"""Names in error messages: a list of them that stays short, and the nearest to one that is misspelt."""

import difflib
from collections.abc import Collection, Iterable

from yarn_bootstrap.errors import UsageError


def names_of(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:12]) + (f" and {len(names) - 12:,} more" if len(names) > 12 else "")


def nearest(name: str, known: Iterable[str]) -> str:
    """A question to end an error with, or "" if no name is near."""
    by_lower = {each.lower(): each for each in known if each != name}
    return "".join(
        f" Did you mean {by_lower[each]!r}?" for each in difflib.get_close_matches(name.lower(), by_lower, 1)
    )


def require_columns(names: Iterable[str], known: Collection[str], asker: str, owner: str = "the data") -> None:
    if unknown := [name for name in names if name not in known]:
        hint = nearest(str(unknown[0]), known)
        raise UsageError(f"{asker} names {names_of(map(str, unknown))}, but {owner} has only: {names_of(known)}.{hint}")
