import pytest

from proxy import Tool
from proxy.search.ranking import by_pattern, by_query

NESTED = {"type": "array", "items": {"properties": {"unit": {"enum": ["kelvin"]}}}}
ENTRIES = [
    ("", Tool("parseHTTPHeader")),
    ("git", Tool("show_log", "Lists commits.")),
    ("", Tool("log", "Write down the log of a ship's log.")),
    ("", Tool("convert", "Température", {"properties": {"values": NESTED}})),
    ("", Tool("tianqi", "查询天气预报")),
    ("", Tool("long", "a" * 5000 + "!")),
]


def names(tools):
    return [tool.name for tool in tools]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("http headers", "parseHTTPHeader"),
        ("GIT", "show_log"),
        ("commit", "show_log"),
        ("show_log", "show_log"),
        ("kelvin", "convert"),
        ("temperature", "convert"),
        ("明天天气", "tianqi"),
        ('NOT name:"ship* (NEAR', "log"),
    ],
)
def test_the_best_tool_comes_first(query, best):
    assert names(by_query(ENTRIES, query, 1)) == [best]


@pytest.mark.parametrize("query", ["", "?!", "array properties"])
def test_signs_and_the_words_of_json_schema_match_nothing(query):
    assert by_query(ENTRIES, query, 5) == []


def test_an_index_is_not_used_for_other_tools():
    assert names(by_query([("", Tool("a", "rain"))], "rain", 5)) == ["a"]
    assert by_query([("", Tool("a", "sun"))], "rain", 5) == []


def test_nor_for_a_new_tool_at_an_old_ones_address():
    for word in "rain", "sun", "fog", "snow":
        assert names(by_query([("", Tool("a", word))], word, 5)) == ["a"]


def test_filler_words_count_only_alone():
    assert names(by_query(ENTRIES, "the commits of", 5)) == ["show_log"]
    assert names(by_query(ENTRIES, "the", 5)) == ["log"]


def test_a_pattern_ranks_names_first_and_never_backtracks():
    assert names(by_pattern(ENTRIES, "commits|^LOG$", 5)) == ["log", "show_log"]
    assert by_pattern(ENTRIES, "^(a+)+$", 5) == []
    with pytest.raises(ValueError, match="lookaround"):
        by_pattern(ENTRIES, "a(?=b)", 5)
