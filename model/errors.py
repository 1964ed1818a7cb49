"""Mistakes that a user can fix, and the checks that every config section shares."""

import math
from collections.abc import Collection, Iterable


class UserError(Exception):
    """Shown as one message with no traceback, so it names the setting or file, and the fix."""


def listing(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def require_choice(key: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not known. Choose from: {listing(choices)}.")


def require_range(name: str, section: object, fields: str, low: float, below: float = math.inf) -> None:
    """Check the space-separated `fields` of a config section. Unset ones pass."""
    for field in fields.split():
        value = getattr(section, field)
        if value is not None and not low <= value < below:
            limit = f" and below {below}" if below < math.inf else ""
            raise UserError(f"{name}.{field}={value} is out of range: it must be at least {low}{limit}.")
