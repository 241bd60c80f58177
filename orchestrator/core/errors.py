"""The exceptions that the CLI prints without a traceback, and helpers for their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

PATH_ERRORS = (
    PermissionError,
    FileNotFoundError,
    FileExistsError,
    NotADirectoryError,
    IsADirectoryError,
)
"""Errors caused by a user-supplied path. They count as invalid input, and are never retried."""

MAX_LISTED_CHOICES = 30
MAX_ACRONYM_LENGTH = 3


class InputError(ValueError):
    """Invalid user input. The message says what is wrong, where, and how to fix it."""


class RunError(RuntimeError):
    """The input was valid, but the computation failed."""


class StorageError(OSError):
    """A read or write failed with a non-retryable error, or failed on every retry."""


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Prepend `prefix` to the message of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from None


def create_missing_extra_error(package: str, extra: str) -> InputError:
    return InputError(
        f"the package {package} is not installed; install the extra `{extra}`, with "
        f"pip install '.[{extra}]' in offsweep's checkout"
    )


def find_closest_match(name: object, choices: Iterable[str]) -> str | None:
    """Return a choice that `name` misspells or abbreviates, ignoring case, or else None."""
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    text = str(name).casefold()
    # One different letter makes an acronym another name, as with BCQ and BC.
    min_similarity = 0.85 if len(text) <= MAX_ACRONYM_LENGTH else 0.7
    completions = [choice for choice in choices_by_casefold if text and choice.startswith(text)]
    matches = get_close_matches(text, choices_by_casefold, 1, min_similarity) or completions
    return choices_by_casefold[matches[0]] if matches else None


def format_suggestion(name: object, choices: Iterable[str]) -> str:
    """Suggest the closest match for a misspelled `name`, or list `choices` if none is close."""
    choices = list(choices)
    if closest_match := find_closest_match(name, choices):
        return f"did you mean {closest_match}?"
    ellipsis = ", …" if len(choices) > MAX_LISTED_CHOICES else ""
    return f"choose from {', '.join(choices[:MAX_LISTED_CHOICES])}{ellipsis}"
