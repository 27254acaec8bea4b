"""An ordered, immutable set of flags."""

import re
from collections.abc import Iterable, Iterator, Mapping

from mxtune.flags.table import Flag
from mxtune.flags.values import KINDS

FlagValue = bool | int | float | str


def _spell(value: FlagValue) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _typed(text: str) -> FlagValue:
    """The value that `text` stands for. Text that a number would not spell back the same way stays text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and str(float(text)) == text:
        return float(text)
    return text


class FlagSet(Mapping[str, FlagValue]):
    """Values by full name, without dashes. Each keeps the spelling that it was given, and reads as a typed value."""

    def __init__(self, values: Mapping[str, FlagValue] | None = None) -> None:
        self._texts: dict[str, str] = (
            dict(values._texts)
            if isinstance(values, FlagSet)
            else {name: _spell(value) for name, value in (values or {}).items()}
        )

    def __getitem__(self, name: str) -> FlagValue:
        return _typed(self._texts[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        """The value of ``LIBTPU_INIT_ARGS``."""
        return " ".join(f"--{name}={text}" for name, text in self._texts.items())

    def __repr__(self) -> str:
        return f"FlagSet({dict(self)!r})"

    def text(self, name: str) -> str:
        """A value as libtpu is given it."""
        return self._texts[name]

    def texts(self) -> dict[str, str]:
        return dict(self._texts)

    def switch(self, name: str) -> bool | None:
        """A boolean flag, in any spelling that libtpu takes. None if it is not set, or is not a boolean."""
        truth = KINDS["bool"].read(self._texts.get(name, ""))
        return None if truth is None else truth == "true"

    def merged(self, changes: Mapping[str, FlagValue]) -> "FlagSet":
        """These flags with `changes` applied: a changed flag keeps its place, and new ones follow."""
        return FlagSet(self._texts | FlagSet(changes)._texts)

    def without(self, names: Iterable[str]) -> "FlagSet":
        dropped = set(names)
        return FlagSet({name: text for name, text in self._texts.items() if name not in dropped})

    def size(self, flag: Flag, libtpu: str | None = None) -> int:
        """The value in force for one of the five flags: the one set here, or else that release's default."""
        return int(self.get(flag.name, flag.default(libtpu)))
