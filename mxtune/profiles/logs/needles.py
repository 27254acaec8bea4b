"""Finds the few lines that matter without trying every pattern, or even every plain word, on all of a log."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping

from mxtune.profiles.text import strip_colours

_NUMERALS = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_LONGEST_REMEMBERED = 1024


class Wording:
    """A pattern, and plain words of which each of its matches holds one. They are far quicker to seek."""

    def __init__(self, pattern: str, *needles: str) -> None:
        self.pattern = re.compile(pattern)
        self.needles = needles


def matches(wordings: Mapping[str, Wording], text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Each kind whose wording a line has, in the table's order."""
    for kind, wording in wordings.items():
        for needle in wording.needles:
            if needle in text:
                if match := wording.pattern.search(text):
                    yield kind, match
                break


def _form(text: str) -> bytes:
    """With every digit as 0, those of hexadecimal included. A text that holds a needle still holds its form."""
    return text.encode("utf-8", "replace").translate(_NUMERALS)


class Needles:
    """A long log repeats a few lines with other numbers in them, so their forms tell which needles to seek at all."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._forms = {needle: _form(needle) for needle in needles}
        self._in_short = functools.lru_cache(maxsize=1024)(self._in_forms)  # for an export's entries

    def _in_forms(self, forms: bytes) -> list[str]:
        return [needle for needle, form in self._forms.items() if form in forms]

    def _likely_in(self, text: str) -> list[str]:
        if len(text) <= _LONGEST_REMEMBERED:
            return self._in_short(_form(text))
        forms = b"\n".join(set(_form(text).split(b"\n")))
        if len(forms) < len(text) // 4:
            return self._in_forms(forms)
        words = b" ".join(set(forms.split()))  # lines that all differ still repeat their words
        return [needle for needle, form in self._forms.items() if all(word in words for word in form.split())]

    def lines(self, text: str) -> list[str]:
        """The lines that hold a needle, in order. A very long one is cut down to the part around it."""
        spans = set()
        for needle in self._likely_in(text):
            found = text.find(needle)
            while found >= 0:
                end = text.find("\n", found)
                end = len(text) if end < 0 else end
                spans.add((max(text.rfind("\n", 0, found) + 1, found - 1024), min(end, found + 8192)))
                found = text.find(needle, end)
        return [strip_colours(text[start:end]) for start, end in sorted(spans)]
