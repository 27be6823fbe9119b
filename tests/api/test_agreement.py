import json

from tests.api.rig import CITY, rigged, think, user
from tests.harness import call


async def test_the_three_apis_ask_and_answer_alike(tmp_path):
    script = think("Two cities.") + "Checking." + call("weather", city="Oslo")
    script += "\n" + call("weather", city="Åre")
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "Åre"})]
    expected = ("Two cities.", "Checking.", calls)
    function = {"name": "weather", "description": "The sky.", "parameters": CITY}
    async with rigged(tmp_path) as rig:
        rig.worker.queue(script)
        completion = await rig.openai.chat.completions.create(
            model="m",
            messages=[{"role": "system", "content": "Be brief."}, user("Hi")],
            tools=[{"type": "function", "function": function}],
        )
        tools = [{"type": "function"} | function]
        response = await rig.response(script, instructions="Be brief.", tools=tools)
        tools = [{"name": "weather", "description": "The sky.", "input_schema": CITY}]
        message = await rig.message(script, system="Be brief.", tools=tools)
        assert len({request.text for request in rig.worker.requests}) == 1

    chat = completion.choices[0].message
    made = [(c.function.name, json.loads(c.function.arguments)) for c in chat.tool_calls]
    assert (chat.reasoning_content, chat.content, made) == expected
    made = [(item.name, json.loads(item.arguments)) for item in response.output[2:]]
    assert (response.output[0].content[0].text, response.output_text, made) == expected
    made = [(block.name, block.input) for block in message.content[2:]]
    assert (message.content[0].thinking, message.content[1].text, made) == expected
