"""Valid conversations that trip templates up. Every word that starts with Q must be rendered."""

import json

from proxy.core.items import Call, Result, Text, Thought
from proxy.core.request import Tool

WEATHER = Tool(
    "get_weather",
    "Qdescribed",
    {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where"}},
        "required": ["city"],
    },
)


def user(text="Qask"):
    return Text("user", text)


def assistant(text):
    return Text("assistant", text)


def system(text):
    return Text("system", text)


def call(n, city=None):
    return Call(f"call_{n:024}", "get_weather", json.dumps({"city": city or f"Qcity{n}"}))


def result(n, text=None):
    return Result(f"call_{n:024}", text or f"Qresult{n}")


ROUND = (user(), call(1), result(1))
CONVERSATIONS = {
    "a round": (system("Qrule"), *ROUND),
    "two rounds": (*ROUND, call(2), result(2), assistant("Qanswer"), user("Qagain")),
    "parallel calls": (user(), call(1), call(2), result(1), result(2)),
    "results out of order": (user(), call(1), call(2), result(2), result(1)),
    "text beside a call": (user(), assistant("Qbeside"), call(1), result(1)),
    "text beside two calls": (user(), assistant("Qbeside"), call(1), call(2), result(1), result(2)),
    "text beside an old call": (
        *(user(), assistant("Qbeside"), call(1), result(1)),
        *(assistant("Qanswer"), user("Qagain"), assistant("Qmore"), call(2), result(2)),
    ),
    "a thought and text beside a call": (user(), Thought("Hm"), assistant("Qbeside"), *ROUND[1:]),
    "a thought alone": (user(), Thought("Hm"), user("Qagain")),
    "an empty answer": (user(), assistant(""), user("Qagain")),
    "the user after a result": (*ROUND, user("Qagain")),
    "the user before a result": (user(), call(1), user("Qagain"), result(1)),
    "a call never answered": (user(), call(1), user("Qagain")),
    "a result without a call": (user(), assistant("Qanswer"), result(1), user("Qagain")),
    "a developer": (Text("developer", "Qrule"), Text("developer", "Qrule2"), user()),
    "a late system message": (
        system("Qrule"),
        user(),
        assistant("Qanswer"),
        system("Qlate"),
        user("Qagain"),
    ),
    "a system message last": (system("Qrule"), user(), system("Qlate")),
    "a system message after a result": (*ROUND, system("Qlate")),
    "a system message alone": (system("Qrule"),),
    "repeated roles": (
        user(),
        user("Qtwo"),
        assistant("Qthree"),
        assistant("Qfour"),
        user("Qfive"),
    ),
    "the assistant first": (system("Qrule"), assistant("Qhello"), user()),
    "a call first": (call(1), result(1)),
    "the assistant last": (user(), assistant("Qanswer")),
    "no arguments": (user(), Call("c", "get_weather", ""), Result("c", "Qresult")),
    "broken arguments": (user(), Call("c", "get_weather", '{"city": "Qpar'), Result("c", "Qbad")),
    "arguments that are a list": (user(), Call("c", "get_weather", '["Qx"]'), Result("c", "Qbad")),
    "one id twice": (*ROUND, call(1, "Qcity2"), result(1, "Qresult2")),
}

ODD_SCHEMAS = [
    None,
    {},
    {"type": "object"},
    {"type": "object", "properties": {"qa": {"type": "string"}, "qb": {}, "qc": True}},
    {"type": "object", "properties": {"qa": {"type": "integer", "enum": [1, 2], "default": 1}}},
    {"type": "object", "properties": {"qa": {"type": ["string", "null"], "description": None}}},
    {
        "type": "object",
        "properties": {"qa": {"type": "array"}, "items": {"type": "array", "items": True}},
    },
    {"type": "object", "properties": {"qa": {"type": "object", "additionalProperties": False}}},
    {
        "type": "object",
        "properties": {"qa": {"oneOf": [{"type": "null"}, {"const": 1}], "default": None}},
    },
    {"properties": {"qa": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "object"}}},
]
