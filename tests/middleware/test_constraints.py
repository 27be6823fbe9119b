"""Constraints through the whole proxy: what the worker is sent, and what the client gets."""

import json

import openai
import pytest

from proxy.core.request import Grammar
from proxy.testing import Reply
from tests.grammar.oracle import Oracle
from tests.harness import TIDE, call, stack, tool

PORT = {"type": "object", "properties": {"port": {"enum": ["Hull"]}}, "required": ["port"]}
HULL = '{"port": "Hull"}'
QUICK = {"constraints": {"compile_seconds": 0}}


def strict(schema):
    return {"type": "function", "function": {"name": "go", "parameters": schema, "strict": True}}


def answer(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}


def structured(**value):
    return {"extra_body": {"structured_outputs": value}}


def sent(p):
    return p.worker.requests[-1].grammar


async def complete(p, **options):
    return await p.client.completions.create(model="m", prompt="<think>", **options)


async def refusal(awaitable, status=400):
    with pytest.raises(openai.APIStatusError) as caught:
        await awaitable
    assert caught.value.status_code == status
    return caught.value.body


async def test_a_request_that_asks_for_nothing_gets_no_grammar(model):
    broken = tool("odd", x={"$ref": "#/nothing", "uniqueItems": True})
    async with stack(model, "Noon.") as p:
        await p.chat(tools=[TIDE, broken])
        assert sent(p) is None


async def test_every_kind_goes_to_xgrammar_as_a_tag_on_both_routes(model):
    old = {"structures": [{"begin": "<a>", "schema": PORT, "end": "</a>"}], "triggers": ["<a"]}
    new = {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": PORT}}
    cases = [
        (structured(choice=["yes", 'n"o']), 'n"o', "maybe"),
        (structured(regex=r"^\d{2}:\d{2}$"), "12:30", "noon"),
        (structured(grammar='root ::= "a"+'), "aa", "b"),
        (structured(grammar='start: "a"+'), "aa", "b"),
        (structured(json=PORT), HULL, "{}"),
        (structured(json_object=True), '{"a": 1}', "[1]"),
        (structured(structural_tag=json.dumps(old)), f"So <a>{HULL}</a>", "<a>{}</a>"),
        (structured(structural_tag=json.dumps(new)), HULL, "{" + " " * 99 + HULL[1:]),
        ({"extra_body": {"response_format": answer(PORT)}}, HULL, "{" + " " * 99 + HULL[1:]),
    ]
    async with stack(model) as p:
        for options, good, bad in cases:
            thoughtful = f"<think>Hm.</think>\n\n{good}"
            p.worker.queue(thoughtful, good)
            assert (await p.chat(**options)).choices[0].message.content == good
            chat = sent(p)
            assert (await complete(p, max_tokens=99, **options)).choices[0].text == good
            assert chat.kind == sent(p).kind == "structural_tag"
            assert Oracle(chat).accepts(thoughtful)
            for grammar in (Oracle(chat), Oracle(sent(p))):
                assert grammar.accepts(good)
                assert not grammar.accepts(bad)


async def test_a_completion_is_warned_of_a_worker_that_waits_for_a_thought(model):
    settings = {"grammar_start": "after_reasoning"}
    async with stack(model, "a", model_settings=settings, middleware=QUICK) as p:
        body = {"model": "m", "prompt": "?", "structured_outputs": {"regex": "a"}}
        async with p.http.post("/v1/completions", json=body) as reply:
            assert "only after a thought" in reply.headers["x-proxy-warning"]


async def test_a_constraint_that_spells_out_the_thought_is_left_whole(model):
    async with stack(model, "<think>a</think>b", middleware=QUICK) as p:
        await p.chat(**structured(regex="<think>a</think>b"))
        assert Oracle(sent(p)).accepts("<think>a</think>b")
        assert not Oracle(sent(p)).accepts("<think>x</think><think>a</think>b")


@pytest.mark.parametrize(
    ("level", "other_name", "wrong_type"), [("function", False, True), ("parameter", False, False)]
)
async def test_strict_levels(model, level, other_name, wrong_type):
    odd = tool("odd", x={"type": "array", "uniqueItems": True})
    settings = {"constraints": {"strict_level": level, "compile_seconds": 0}}
    async with stack(model, call("odd", x=[1, 1]), middleware=settings) as p:
        reply = await p.chat(tools=[TIDE, odd])
        assert reply.choices[0].finish_reason == "tool_calls", "only strict tools are checked"
        grammar = Oracle(sent(p))
    assert grammar.accepts("Noon.")
    assert grammar.accepts(call("get_tide", port="Hull") + "\n" + call("odd", x=[1]))
    assert grammar.accepts(call("get_time")) == other_name
    assert grammar.accepts(call("get_tide", port=1)) == wrong_type


@pytest.mark.parametrize("filtered", [True, False])
async def test_the_tool_choice_holds_with_or_without_its_middleware(model, filtered):
    tide, go = call("get_tide", port="Hull"), call("go", port="Hull")
    only_tide = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "get_tide"}}]}
    cases = [
        ({"tool_choice": "none"}, "Noon.", tide),
        ({"tool_choice": "required"}, f"{tide}\n{go}", "Noon."),
        ({"tool_choice": {"type": "function", "function": {"name": "go"}}}, go, tide),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": only_tide}}, tide, go),
        ({"parallel_tool_calls": False}, f"So. {tide}", f"{tide}\n{tide}"),
    ]
    async with stack(model, middleware=QUICK | {"tool_choice": {"enabled": filtered}}) as p:
        for options, good, bad in cases:
            p.worker.queue(good)
            await p.chat(tools=[TIDE, tool("go", port={})], **options)
            assert Oracle(sent(p)).accepts(good)
            assert not Oracle(sent(p)).accepts(bad)


async def test_what_cannot_be_enforced_is_refused_before_a_worker_is_asked(model):
    unique = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}
    tag = {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": unique}}
    unchecked = tag | {"format": {"type": "json_schema", "json_schema": {"multipleOf": 0.5}}}
    large = {"type": "object", "description": "x" * 2**20}
    started = [{"role": "user", "content": "?"}, {"role": "assistant", "content": '{"port"'}]
    prefill = {"messages": started, "extra_body": {"continue_final_message": True}}
    cases = [
        ({"response_format": answer(unique)}, "`uniqueItems` at #/properties/ids"),
        ({"tools": [strict(unique)]}, "tool 'go' uses `uniqueItems` at #/properties/ids"),
        ({"response_format": tag}, "at /format/json_schema uses `uniqueItems`"),
        ({"response_format": unchecked}, "uses `multipleOf`"),
        ({"response_format": answer({"oneOf": [PORT, PORT]})}, "fits another"),
        ({"response_format": answer({"$ref": "other.json"})}, "is not local"),
        ({"response_format": answer({"$ref": "other.json"}, strict=False)}, "is not local"),
        ({"response_format": answer({"type": "str"}, strict=False)}, "unusable `type` at #"),
        ({"response_format": answer({"$ref": "#"}, strict=False)}, "leads back to itself"),
        ({"response_format": answer({"pattern": "("})}, "is not valid"),
        ({"response_format": answer(large)}, "larger than"),
        ({"tools": [strict({"type": "string"})]}, "allows no object"),
        (structured(regex="(?!a)b"), "'(?!'"),
        (structured(regex="(a"), "xgrammar cannot compile"),
        (structured(grammar="root ::= missing"), "xgrammar cannot compile"),
        (structured(structural_tag='{"format": 1}'), "tag is not valid"),
        (structured(structural_tag='{"format": {"type": "sequence"}}'), "cannot compile"),
        (structured(choice=[]), "choice"),
        ({"response_format": answer(PORT), **prefill}, "prefilled"),
    ]
    async with stack(model) as p:
        for options, message in cases:
            assert message in (await refusal(p.chat(stream=True, **options)))["message"]
        assert not p.worker.requests
        p.worker.queue('{"ids": [1, 1]}')
        await p.chat(response_format=answer(unique, strict=False))


async def test_what_only_the_final_check_holds_is_accepted_with_a_warning(model):
    def open_object(key):
        return {"type": "object", "properties": {key: {"type": "integer"}}, "required": [key]}

    number, text = {"type": "number"}, {"type": "string"}
    keyed = {"patternProperties": {"^x-": number}, "additionalProperties": text}
    cases = [
        ({**text, "format": "email", "maxLength": 9}, "a@b.co", "abcdef@b.co", "`maxLength`"),
        ({**text, "pattern": "^a+b+$", "minLength": 3}, "abb", "ab", "`minLength`"),
        ({**number, "multipleOf": 0.25}, 1.75, 1.8, "`multipleOf`"),
        ({**text, "format": "regex"}, "a+", "(", "`format` 'regex'"),
        ({**text, "not": {"const": "a"}}, "b", "a", "`not`"),
        ({"oneOf": [number, {"type": "integer"}]}, 1.5, 1, "`oneOf`"),
        (keyed, {"x-a": 1, "b": "c"}, {"x-a": "c"}, "`patternProperties`"),
        ({**text, "format": "sku"}, "a", 1, "'sku' at #/properties/v, which nothing enforces"),
        ({**number, "multipleOf": 1}, 2, 2.5, None),
        ({**text, "minLength": 1}, '"\n', "", None),
        ({"oneOf": [open_object("a"), open_object("b")]}, {"b": 1}, {"a": 1, "b": 1}, None),
    ]
    async with stack(model, middleware=QUICK) as p:
        create = p.client.chat.completions.with_raw_response.create
        for part, good, bad, warning in cases:
            asked = {"response_format": answer({"properties": {"v": part}})}
            p.worker.queue(written := json.dumps({"v": good}), json.dumps({"v": bad}))
            reply = await create(model="m", messages=[{"role": "user", "content": "?"}], **asked)
            assert Oracle(sent(p)).accepts(written), part
            warned = reply.headers.get("x-proxy-warning")
            assert warning in warned if warning else warned is None, part
            assert (await refusal(p.chat(**asked), 502))["code"] == "constraint_violated"


async def test_a_loose_tool_that_does_not_compile_keeps_only_its_name(model):
    odd = tool("odd", x={"type": "string", "pattern": "^[z-a]$"})
    async with stack(model, call("odd", x="b")) as p:
        await p.chat(tools=[odd], tool_choice="required")
        assert Oracle(sent(p)).accepts(call("odd", x="b"))
        assert not Oracle(sent(p)).accepts(call("even", x="b"))


async def test_a_workers_refusal_of_a_grammar_is_the_clients_error(model):
    async with stack(model, Reply(refuse=400, message="bad grammar"), "a", middleware=QUICK) as p:
        assert "bad grammar" in (await refusal(p.chat(**structured(regex="a"))))["message"]
        assert len(p.worker.requests) == 1
        assert (await p.chat()).choices[0].message.content == "a"


async def test_output_that_breaks_a_promise_is_an_error(model):
    cases = [
        ({"response_format": answer(PORT)}, '{"port": "Rye"}', "at port"),
        ({"response_format": {"type": "json_object"}}, "[]", "not a JSON object"),
        (structured(choice=["yes"]), "no", "none of the choices"),
        ({"tools": [strict(PORT)]}, call("go"), '"port" is a required'),
        ({"tools": [strict(PORT)]}, call("go", port="?").replace('"?"', "?"), "not valid JSON"),
        ({"tools": [TIDE], "tool_choice": "required"}, "No.", "made no call"),
    ]
    async with stack(model, middleware=QUICK) as p:
        for options, output, message in cases:
            p.worker.queue(output, Reply(output, pace=0.001))
            error = await refusal(p.chat(**options), 502)
            assert error["code"] == "constraint_violated"
            assert message in error["message"]
            with pytest.raises(openai.APIError, match=message):
                await p.streamed(**options)
        metrics = await (await p.http.get("/metrics")).text()
        assert 'proxy_validation_failures_total{kind="answer",model="m"}' in metrics


async def test_output_that_was_cut_off_breaks_no_promise(model):
    async with stack(model, HULL, HULL, call("go", port="Hull"), middleware=QUICK) as p:
        reply = await p.chat(response_format=answer(PORT), max_tokens=5)
        assert reply.choices[0].finish_reason == "length"
        reply = await p.chat(response_format=answer(PORT), stop="Hull")
        assert reply.choices[0].message.content == '{"port": "'
        reply = await p.chat(tools=[strict(PORT)], tool_choice="required", max_tokens=45)
        assert reply.choices[0].finish_reason == "length"


@pytest.mark.parametrize("off", [["reasoning"], ["tool_calls"], ["reasoning", "tool_calls"]])
async def test_markup_left_in_the_content_is_no_violation(model, off):
    thought, go = "<think>Hm.</think>\n\n", call("go", port="Hull")
    toggles = QUICK | {name: {"enabled": False} for name in off}
    replies = (thought + HULL, thought + go, thought + go, thought + "{}")
    async with stack(model, *replies, middleware=toggles) as p:
        both = {"tools": [strict(PORT)], "response_format": answer(PORT)}
        assert (await p.chat(**both)).choices[0].message.content.endswith(HULL)
        await p.chat(**both)
        await p.chat(**both, tool_choice="required")
        await refusal(p.chat(**both), 502)


@pytest.mark.parametrize("backend", ["guidance", "outlines"])
async def test_other_backends_get_no_tag_and_forced_calls_still_hold(model, backend):
    go = json.dumps({"name": "go", "arguments": {"port": "Hull"}})
    async with stack(model, model_settings={"grammar_backend": backend}) as p:
        p.worker.queue(f"[{go}, {go}]", go, HULL, call("go", port="Hull"), "a")
        reply = await p.chat(tools=[strict(PORT)], tool_choice="required")
        assert [x.function.arguments for x in reply.choices[0].message.tool_calls] == [HULL] * 2
        assert sent(p).kind == "json_schema"
        assert Oracle(sent(p)).accepts(f"[{go}, {go}]")
        assert not Oracle(sent(p)).accepts(go.replace("Hull", "Rye"))

        both = {"tools": [strict(PORT)], "response_format": answer(PORT)}
        assert (await p.chat(**both)).choices[0].message.tool_calls
        assert (await p.chat(**both)).choices[0].message.content == HULL
        assert all(map(Oracle(sent(p)).accepts, [go, HULL]))

        raw = await p.client.chat.completions.with_raw_response.create(
            model="m", messages=[{"role": "user", "content": "?"}], tools=[strict(PORT)]
        )
        assert "checked but not enforced" in raw.headers["x-proxy-warning"]
        assert raw.parse().choices[0].message.tool_calls
        assert sent(p) is None

        await p.chat(**structured(regex="a+"))
        assert sent(p) == Grammar("regex", "a+")
        await refusal(p.chat(response_format={"type": "structural_tag", "format": {"type": "or"}}))
        if backend == "outlines":
            await refusal(p.chat(**structured(grammar='root ::= "a"')))


async def test_a_bare_grammar_in_an_open_thought_is_read_as_the_answer(model, tmp_path):
    template = tmp_path / "opens.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    settings = {"chat_template": template, "grammar_backend": "guidance"}
    settings |= {"reasoning_format": "qwen3"}
    for start, output in (("first_token", HULL), ("after_reasoning", f"Hm.</think>{HULL}")):
        async with stack(model, output, model_settings=settings | {"grammar_start": start}) as p:
            assert (await p.chat(response_format=answer(PORT))).choices[0].message.content == HULL
