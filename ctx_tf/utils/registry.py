"""The table behind each extension point: backbones, augmentations, readers and export formats."""

from collections.abc import Callable

from ctx_tf.utils.errors import UserError


class Registry[Entry]:
    """Entries by name, in the order of registration. `kind` names them in error messages."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.entries: dict[str, Entry] = {}

    def add(self, name: str, entry: Entry) -> None:
        if name in self.entries:
            raise ValueError(f"The {self._kind} {name!r} is already registered.")
        self.entries[name] = entry

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """`add` as a decorator."""

        def decorate(entry: Entry) -> Entry:
            self.add(name, entry)
            return entry

        return decorate

    def get(self, name: str) -> Entry:
        if name not in self.entries:
            raise UserError(
                f"Unknown {self._kind} {name!r}. Choose from {', '.join(self.entries)}."
            )
        return self.entries[name]
