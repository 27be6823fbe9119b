"""Keeps payments within a budget, and card numbers from the model. Load it before `tool`."""

import re
from dataclasses import replace

from pydantic import BaseModel

from proxy import Forbidden, NextTool, ToolResult, ToolRun

CARD = re.compile(r"\b\d(?:[ -]?\d){12,18}\b")


class Guard:
    class Settings(BaseModel):
        tool: str = "pay"
        max_amount: float

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    async def __call__(self, run: ToolRun, call_next: NextTool) -> ToolResult:
        if run.name == self.settings.tool and run.arguments["amount"] > self.settings.max_amount:
            raise Forbidden(f"The most that may be paid is {self.settings.max_amount:g}.")
        result = await call_next(run)
        return replace(result, text=CARD.sub("[card number]", result.text))
