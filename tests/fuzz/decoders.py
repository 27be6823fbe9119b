"""Damaged requests, through the prompt and the grammar and back out: only a 4xx may be raised."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from proxy.api import body
from proxy.api.operation import Incoming, encode
from proxy.app.gateway import Gateway
from proxy.config.load import validate
from proxy.core.errors import ProxyError
from proxy.core.events import Finish, TextDelta, Usage
from proxy.core.request import Caller
from proxy.core.stream import replay
from proxy.server.routes import operations
from proxy.testing import write_model
from tests.fuzz.seeds import SEEDS, SPARE


def places(node):
    """Every container in a JSON value, with each of its keys."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


FIELDS = sorted({(str(key), json.dumps(node[key])) for node, key in places([SEEDS, SPARE])})
FIELDS = [(key, text) for key, text in FIELDS if len(text) < 600 or text.startswith('"')]


def damaged(seed, source):
    fields = json.loads(json.dumps(seed))
    for _ in range(source.ConsumeIntInRange(0, 5)):
        node, key = source.PickValueInList(list(places(fields)))
        name, text = source.PickValueInList(FIELDS)
        match source.ConsumeIntInRange(0, 4):
            case 0:
                del node[key]
            case 1:
                node[key] = json.loads(text)
            case 2:
                node[key] = source.ConsumeUnicodeNoSurrogates(source.ConsumeIntInRange(0, 12))
            case 3:
                namesakes = [text for name, text in FIELDS if name == key]
                node[key] = json.loads(source.PickValueInList(namesakes or [text]))
            case _ if isinstance(node, list):
                node.insert(key, json.loads(text))
            case _:
                node[name] = json.loads(text)
    return json.dumps(fields).encode()


async def worker(_):
    return replay([TextDelta("{"), Finish("length", Usage(1, 1))])


async def prepared(folder):
    # The pool is never started, so the worker's address is never dialled.
    model = {"name": "m", "workers": ["grpc://127.0.0.1:1"], "tokenizer": str(write_model(folder))}
    tables = {"store": {"path": "store.db"}, "middleware": {"constraints": {"compile_seconds": 0}}}
    gateway = Gateway(validate({"models": [model], **tables}, folder))
    await gateway.models[0].prepare()
    return gateway


def target_for(api):
    folder, loop = TemporaryDirectory(), asyncio.new_event_loop()
    gateway = loop.run_until_complete(prepared(Path(folder.name)))
    limits = gateway.settings.limits
    generate = gateway.models[0].without_workers(worker)
    routes = {operation.path: operation.handle for operation in operations(gateway)}
    create = routes["/v1/chat/completions" if api == "chat" else f"/v1/{api}"]

    async def answer(data):
        exchange = await create(Incoming("0" * 32, Caller(), body.parse(data, limits), {}, {}))
        body.check(exchange.requests, limits)
        async with await generate(replace(exchange.requests[0], model="m", n=1)) as stream:
            events = [event async for events in stream for event in events]
        reply = await exchange.encoder.fold(events)
        encode(reply)
        if reply.get("store"):
            listing = Incoming("", Caller(), {}, {"id": reply["id"]}, {})
            encode(await routes["/v1/responses/{id}/input_items"](listing))

    def target(source, _kept=folder):
        data = damaged(SEEDS[api], source)
        try:
            loop.run_until_complete(answer(data))
        except Exception as error:
            if not (isinstance(error, ProxyError) and error.status < 500):
                error.add_note(data.decode())
                raise

    loop.run_until_complete(answer(json.dumps(SEEDS[api]).encode()))
    return target
