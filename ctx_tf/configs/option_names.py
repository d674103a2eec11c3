"""The names of the options that select a config. Checking them imports no TensorFlow."""

from collections.abc import Iterable

from ctx_tf.utils.errors import UserError

_OPTIONS = (
    *("experiment", "context", "config_file", "params_override"),
    *("epochs", "seed", "precision", "image_size", "batch_size", "learning_rate"),
)


def check_option_names(names: Iterable[str]) -> None:
    if unknown_names := set(names).difference(_OPTIONS):
        raise UserError(
            f"Unknown option {min(unknown_names)}. The config options are {', '.join(_OPTIONS)}."
        )
