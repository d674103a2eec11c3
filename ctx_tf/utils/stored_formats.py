"""Reading the versioned JSON files that describe datasets, models and exports."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctx_tf.utils.errors import UserError


@contextlib.contextmanager
def report_corruption(path: Path, advice: str = "") -> Iterator[None]:
    """Turns a parsing error, a missing key or a wrong type in the block into a `UserError`."""
    try:
        yield
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        message = f"{path} is corrupt, or was not written by ctx-tf: {cause}. {advice}"
        raise UserError(message.rstrip()) from error


def read_versioned_json(path: Path, max_version: int, advice: str = "") -> dict[str, Any]:
    """Reads a JSON object whose `format_version` is at most `max_version`."""
    with report_corruption(path, advice):
        document = json.loads(path.read_bytes())
        if (version := document["format_version"]) > max_version:
            raise UserError(
                f"{path} was written by a newer ctx-tf: its format_version is {version}, and this "
                f"release reads up to {max_version}. Upgrade ctx-tf."
            )
    return document
