"""The shortcuts by which most lines are skipped must lose none that a pattern would match."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mxtune.profiles.logs import clues, troubles
from mxtune.profiles.logs.needles import Needles

WORDINGS = clues.WORDINGS | troubles.WORDINGS
NEEDLES = ["F0", "F20", "argv[", " : ", "core dumped"]
PARTS = st.sampled_from([*NEEDLES, "F3", "Fa", "core ", "dumped", ":", " ", "é", "\ud800", "\n"])


@pytest.mark.parametrize("kind", WORDINGS)
@settings(max_examples=30)
@given(data=st.data())
def test_each_match_of_a_pattern_holds_one_of_its_needles(kind, data):
    wording = WORDINGS[kind]
    text = data.draw(st.from_regex(wording.pattern, alphabet=st.characters(codec="ascii")))
    text = re.sub(r"F\d(?=\d{3})", "F0", text)  # a header's date is a real one
    assert any(needle in (text.lower() if kind == "busy" else text) for needle in wording.needles)


@given(st.lists(PARTS, max_size=20).map("".join), st.sampled_from(["", "step done\n" * 200, "step " * 300 + "\n"]))
def test_the_lines_found_are_those_that_hold_a_needle(text, noise):
    text = noise + text
    assert Needles(NEEDLES).lines(text) == [line for line in text.split("\n") if any(each in line for each in NEEDLES)]
