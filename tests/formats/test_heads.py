"""`in_head` lets a stream wait, which its first text or thought must never do."""

from proxy.core.items import Turn
from tests.formats.reading import call, each_tool, tools_for

TIDE = call("get_tide", port="Cork")
TEXTS = ("The tide is high.", "get_tide says so", "[1] Cork", "<b>Cork</b>", '{"a": 1}', "to Cork")


def heads(pair, output):
    """Each start of the output that ends in a call's head."""
    scanner, found = pair.scanner("", tools_for(TIDE)), []
    for end, char in enumerate(output, 1):
        scanner.feed(char)
        if scanner.in_head:
            found.append(output[:end])
    return found


@each_tool()
def test_text_and_thought_are_never_in_a_head(pair):
    torn = [opener[:-1] + "~ is no opener" for opener in pair.tool.openers]
    for text in (*TEXTS, *torn):
        for output in text, pair.write(Turn(text=text)), pair.write(Turn(text, text)):
            assert heads(pair, output) == []


@each_tool(lambda tool: tool.marked and (tool.section[0] or tool.block[0] or tool.lead))
def test_the_name_after_an_opener_is_in_a_head(pair):
    assert any(start.endswith("get_t") for start in heads(pair, pair.tool.write([TIDE])))
