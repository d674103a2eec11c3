"""Errors that users can act on."""

from ctx_tf.utils.text import escape_control_characters


class UserError(Exception):
    """Invalid input or a failure of the machine. The message names the file and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))


class DeviceError(UserError):
    """A device is unusable. TensorFlow's native log has the details."""


class Interrupted(UserError):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number

    def __reduce__(self) -> tuple:
        return type(self), (str(self), self.signal_number)
