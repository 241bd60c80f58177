"""Progress reporting: a long task is a generator that yields its completed fraction."""

from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

Result = TypeVar("Result")


class ProgressIterator(Generic[Result]):
    """Yields a generator's completed fractions, and then holds its return value in `result`."""

    result: Result

    def __init__(self, generator: Generator[float, None, Result]) -> None:
        self._generator = generator

    def __iter__(self) -> Iterator[float]:
        self.result = yield from self._generator


def run_to_completion(
    generator: Generator[float, None, Result],
    on_progress: Callable[[float], object] = lambda _: None,
) -> Result:
    """Exhaust `generator`, pass each yielded fraction to `on_progress`, and return its result."""
    fractions = ProgressIterator(generator)
    for fraction in fractions:
        on_progress(fraction)
    return fractions.result
