"""What a chat template is given to write. Each part is a word that is found nowhere else."""

import json

from proxy.core.items import Call
from proxy.core.request import Tool

PROBE_ANSWER = "Zanswer"
PROBE_THOUGHT = "Zthought"
PROBE_VALUE = "7391468"
"""Digits, since some templates write Python calls without quoting strings."""
PROBE_CALL = Call("a1B2c3D4e", "zprobe", json.dumps({"zkey": PROBE_VALUE}))
PROBE_TOOL = Tool(
    PROBE_CALL.name,
    "Ztool",
    {
        "type": "object",
        "properties": {"zkey": {"type": "string", "description": "Zkey"}},
        "required": ["zkey"],
    },
)
