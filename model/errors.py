"""Mistakes that a user can fix, and the checks that every config section shares."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Shown as one message with no traceback, so it names the setting or file, and the fix."""


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    """For code that does not know which setting led to it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{setting}: {error}") from error


def listing(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_choice(key: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not known. Choose from: {listing(choices)}.")


def require_range(
    name: str, section: object, fields: str, low: float, below: float = math.inf, most: float = math.inf
) -> None:
    """Check the space-separated `fields` of a config section. Unset ones pass."""
    for field in fields.split():
        value = getattr(section, field)
        if value is not None and not (low <= value < below and value <= most):
            limit = f" and below {below}" if below < math.inf else f" and at most {most}" if most < math.inf else ""
            raise UserError(f"{name}.{field}={value} is out of range: it must be at least {low}{limit}.")
