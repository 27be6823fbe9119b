"""Images reach a chat upstream in their place, whichever API brought them."""

import json

from aiohttp import web
from aiohttp.test_utils import TestServer

from proxy.testing import running_proxy
from tests.api.rig import Rig, user

URL = "data:image/png;base64,AA=="


async def test_images_and_nothing_else_of_an_api_go_upstream():
    bodies = []

    async def models(_):
        return web.json_response({"object": "list", "data": [{"id": "m"}]})

    async def chat(request):
        bodies.append(await request.json())
        choice = {"index": 0, "delta": {"content": "A cat."}, "finish_reason": "stop"}
        chunk = {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 3}}
        text = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")

    upstream = web.Application()
    upstream.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    async with TestServer(upstream, host="127.0.0.1") as server:
        model = {"name": "m", "workers": [f"http://127.0.0.1:{server.port}"], "protocol": "chat"}
        async with running_proxy({"models": [model]}) as url:
            rig = Rig(None, url)
            async with rig.openai, rig.anthropic:
                parts = [
                    {"type": "input_text", "text": "See"},
                    {"type": "input_image", "image_url": URL},
                ]
                response = await rig.openai.responses.create(
                    model="m", input=[user(parts)], metadata={"a": "b"}, prompt_cache_key="k"
                )
                source = {"type": "base64", "media_type": "image/png", "data": "AA=="}
                parts = [{"type": "text", "text": "See"}, {"type": "image", "source": source}]
                message = await rig.anthropic.messages.create(
                    model="m", max_tokens=9, messages=[user(parts)], metadata={"user_id": "u"}
                )
    assert response.output_text == message.content[0].text == "A cat."
    content = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": URL}}]
    assert [body["messages"] for body in bodies] == [[user(content)]] * 2
    assert not any(body.keys() & {"metadata", "prompt_cache_key"} for body in bodies)
