"""The error that marks a source file as invalid."""

import contextlib
from collections.abc import Iterator


class InvalidInputError(ValueError):
    """The content of a source file violates its format.

    `ConversionLog.reading` reports it with the path of the file. Any other exception from a
    reader, except `OSError`, is a bug in the reader and propagates.
    """


@contextlib.contextmanager
def raise_as_invalid_input(*error_types: type[Exception]) -> Iterator[None]:
    """Wraps one library call that signals invalid input with one of `error_types`."""
    try:
        yield
    except error_types as error:
        raise InvalidInputError(str(error)) from error
