"""Lists the packages, with the recipes of `configs/`. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["ctx_tf", "ctx_tf.*"]), "ctx_tf.recipes"],
    package_dir={"ctx_tf": "ctx_tf", "ctx_tf.recipes": "configs"},
)
