"""A valid body for each API, with as many of its shapes as fit together."""

PORT = {"type": "string", "pattern": "^[A-Z]+$"}
SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"$ref": "#/$defs/port"},
        "days": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 9},
            "minItems": 1,
        },
        "unit": {"anyOf": [{"enum": ["m", 1]}, {"const": None}]},
    },
    "required": ["port"],
    "additionalProperties": False,
    "$defs": {"port": PORT},
}
FUNCTION = {"name": "tide", "description": "Tides.", "parameters": SCHEMA, "strict": True}
NAMED = {"type": "function", "function": {"name": "tide"}}
CALL = {"name": "tide", "arguments": '{"port": "Cork"}'}
TEXT = {"type": "text", "text": "When?"}
SAMPLING = {"model": "m", "stream": True, "temperature": 1, "seed": 1, "stop": ["x"]}
MCP = {"type": "mcp", "server_label": "s", "require_approval": {"never": {"tool_names": ["t"]}}}

LATER = {"type": "function", "name": "rain", "defer_loading": True}
SEEDS = {
    "chat": SAMPLING
    | {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [TEXT], "name": "ann"},
            {"role": "assistant", "reasoning": "Hm", "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "Noon"},
        ],
        "tools": [
            {"type": "function", "function": FUNCTION},
            {"type": "custom", "custom": {"name": "patch", "format": {"type": "text"}}},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [NAMED]},
        },
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True},
        "reasoning_effort": "low",
        "continue_final_message": False,
    },
    "completions": SAMPLING
    | {
        "prompt": ["High", "Low"],
        "echo": True,
        "n": 2,
        "logit_bias": {"1": 1},
        "structured_outputs": {"json": SCHEMA},
    },
    "responses": SAMPLING
    | {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
            {"type": "reasoning", "summary": [TEXT], "encrypted_content": "thought.v1.SG0="},
            {"type": "function_call", "call_id": "c", "namespace": "sea"} | CALL,
            {"type": "custom_tool_call", "call_id": "d", "name": "patch", "input": "+"},
            {"type": "function_call_output", "call_id": "c", "output": [TEXT]},
            {"type": "custom_tool_call_output", "call_id": "d", "output": "Done"},
            {"type": "mcp_call", "id": "e", "error": {"content": [TEXT]}} | CALL,
            {"type": "additional_tools", "tools": [{"type": "function", "name": "wind"}]},
            {"type": "tool_search_call", "call_id": "f", "arguments": {"query": "sea"}},
            {"type": "tool_search_output", "call_id": "f", "execution": "server", "tools": [LATER]},
            {
                "type": "configuration_update",
                "reasoning": {"effort": "low"},
                "tools": {
                    "add": [{"definition": LATER}, {"reference": {"type": "tool_search"}}],
                    "remove": [{"type": "namespace", "name": "sea"}],
                },
            },
        ],
        "tools": [
            {"type": "namespace", "name": "sea", "tools": [{"type": "function"} | FUNCTION]},
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "a"}},
            {"type": "web_search"},
            {"type": "tool_search", "execution": "server"},
            LATER,
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "include": ["reasoning.encrypted_content"],
    },
    "messages": SAMPLING
    | {
        "max_tokens": 100,
        "system": [{"type": "text", "text": "x-anthropic-billing-header: 1\nBe brief."}],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "text", "data": "a"}}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "thought.v1.SG0="},
                    {"type": "server_tool_use", "id": "s", "name": "tool_search_", "input": {}},
                    {
                        "type": "tool_search_tool_result",
                        "tool_use_id": "s",
                        "content": {"tool_references": [{"tool_name": "rain"}]},
                    },
                    {"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "Cork"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}],
            },
        ],
        "tools": [
            {"name": "tide", "input_schema": SCHEMA},
            {"name": "rain", "input_schema": {}, "defer_loading": True},
            {"type": "web_search_20250305"},
            {"type": "tool_search_tool_regex"},
        ],
        "tool_choice": {"type": "auto", "name": "tide"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}

# What a seed cannot hold and stay valid, for mutations to put in.
SPARE = {
    "tools": [MCP, {"type": "mcp_toolset", "mcp_server_name": "s", "configs": {"t": {}}}],
    "mcp_servers": [{"name": "s", "tool_configuration": {"allowed_tools": ["t"]}}],
    "tool_choice": NAMED,
    "tool_calls": [{"id": "d", "type": "custom", "custom": {"name": "patch", "input": "+"}}],
    "input": [
        {"type": "item_reference", "id": f"msg_{'0' * 32}_0"},
        {"type": "mcp_approval_request", "id": "a"},
        {"type": "mcp_approval_response", "approval_request_id": "a", "approve": True},
    ],
    "content": [
        {"type": "thinking", "thinking": [TEXT]},
        {"type": "input_image", "image_url": "data:,"},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"type": "a"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}},
        {"type": "tool_removal", "tool": {"type": "mcp_toolset_reference", "server_name": "s"}},
        {"type": "image", "source": {"type": "base64", "data": ""}},
        {"type": "search_result", "title": "", "source": "", "content": [TEXT]},
    ],
    "replace": [{"reference": {"type": "mcp", "server_label": "s", "name": "t"}}],
    "execution": "client",
    "prompt": [[1, 2], [3]],
    "messages": [{"role": "assistant", "content": "It is"}],
    "previous_response_id": f"resp_{'0' * 32}",
    "structured_outputs": {"regex": "a+", "choice": ["a"], "grammar": 'root ::= "a"'},
    "response_format": {"type": "structural_tag", "format": {"type": "any_text"}},
    "schema": {"allOf": [PORT, {"maxLength": 3}], "oneOf": [{"format": "date"}], "not": {}},
    "odd": [None, True, -1, 0.5, 2**31, 2**70, 1e308, "", "\0", "<|im_end|>", "[" * 5000, "#", []],
    "words": ["required", "none", "any", "tool", "developer", "json_object", "disabled", "null"],
}
