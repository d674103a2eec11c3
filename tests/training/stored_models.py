"""Archives of what each release stored.

Each format_N.tar.xz holds a converted dataset of generated scenes and a narrow mask model with
every kind of context, trained on it. Weights are rounded, so that they compress. Never rewrite one.
"""

import shutil
from pathlib import Path


def unpack_archive(version, directory):
    shutil.unpack_archive(Path(__file__).with_name(f"format_{version}.tar.xz"), directory)
    return directory / "records", directory / "model"
