import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.api.custom import InputReader


def read(arguments, size, complete=True):
    reader = InputReader()
    pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    return "".join(pieces) + reader.finish(complete)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text('ab"\\/u0d8\n\x00é😀 '), st.booleans(), st.integers(1, 9), st.integers(0, 60))
def test_any_cutting_gives_the_input_and_a_cut_off_call_its_start(text, escaped, size, end):
    arguments = json.dumps({"input": text}, ensure_ascii=escaped)
    assert read(arguments, size) == text
    assert text.startswith(read(arguments[:end], size, complete=False))


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"patch": "renamed"}', "renamed"),
        ('{"input": 5}', '{"input": 5}'),
        (r'{"input": "\d \ud83d."}', r"\d \ud83d."),
    ],
)
def test_odd_arguments_are_passed_on_as_written(arguments, expected, size):
    assert read(arguments, size) == expected
