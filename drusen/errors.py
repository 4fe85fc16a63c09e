"""Errors that reach users as one message, without a traceback."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class DrusenError(Exception):
    """An error that the user can correct; the message says how."""


class UngradableError(DrusenError):
    """A readable image that cannot be measured."""


class WriteError(DrusenError):
    """A result could not be saved."""


class Interrupted(BaseException):
    """A signal stopped the run. Not an `Exception`, so that it ends a sweep too."""


def require(condition: object, message: str) -> None:
    """Raise a `DrusenError` unless the condition holds."""
    if not condition:
        raise DrusenError(message)


def format_list(names: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` names for a message, and count the rest."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + rest


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with one message and a non-zero status on a `DrusenError` or an interruption."""
    try:
        yield
    except DrusenError as error:
        sys.exit(f"Error: {error}")
    except (Interrupted, KeyboardInterrupt) as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        sys.exit(130)
