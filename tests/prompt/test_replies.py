"""A short first exchange waits packed, and comes back whole to its owner alone."""

from dataclasses import replace
from datetime import date

import pytest

from proxy import Request, Text
from proxy.core.items import Turn
from proxy.core.request import Caller, Serving
from proxy.prompt.encoder import Segment
from proxy.prompt.frame import Frame
from proxy.prompt.ids import TokenIds
from proxy.prompt.replies import Link, Replies, owner


@pytest.mark.parametrize("serving", [Serving(), Serving("tuned"), Serving(salt="pepper")])
@pytest.mark.parametrize("question", ["When?", "Wann \ud83d?"])
def test_a_short_exchange_comes_back_whole_to_its_owner_alone(question, serving):
    replies = Replies(1 << 20)
    first = Request("r", "m", (Text("user", question),), serving=serving)
    frame = Frame((("get_tide", -(2**63)),), 2**63 - 1, 3, date(2027, 1, 1), 0)
    link = Link(None, [Segment(question, TokenIds.of([7, 300, 70_000]))], frame)
    replies.remember(owner(first), replies.recall(first), link, [8, 9], Turn(text="At noon."))

    second = replace(first, items=(*first.items, Text("assistant", "At noon."), Text("user", "?")))
    assert replies.recall(replace(second, caller=Caller("other"))).link is None
    assert replies.recall(replace(second, serving=Serving(salt="other"))).link is None
    (found,) = replies.chain(replies.recall(second).link)
    assert (found.frame, found.added, list(found.output)) == (frame, link.added, [8, 9])
    assert found.added[0].ids.varints == link.added[0].ids.varints
