"""Thinking on, off and its effort, in the words of one template.

Families name their switches differently. A template gets those that change what it renders.
"""

import re

from proxy.core.request import Json, Thinking
from proxy.model.template.probe import USER, Probe, say

_SWITCHES: dict[str, tuple[tuple[object, object], ...]] = {
    # Each variable's known values for (off, on).
    "enable_thinking": ((False, True),),
    "thinking": ((False, True),),
    "reasoning": ((False, True),),
    "thinking_mode": (("disabled", "enabled"), ("chat", "thinking")),
    "thinking_budget": ((0, -1),),
}
_EFFORT_KEYS = ("reasoning_effort", "thinking_effort")
_OFF_WORDS = ("none", "no_think")
_EFFORTS = {
    # Each effort's words, best first. Most templates know only low, medium and high.
    "none": (*_OFF_WORDS, "minimal", "low"),
    "minimal": ("minimal", "low"),
    "low": ("low",),
    "medium": ("medium",),
    "high": ("high",),
    "xhigh": ("xhigh", "max", "high"),
    "max": ("max", "xhigh", "high"),
}
_BUDGETS = {"minimal": 512, "low": 1024, "medium": 4096, "high": 16384}
_COMMANDS = ("/no_think", "/think")
_CLIENT_KEYS = ("enable_thinking", "thinking")


class Switches:
    def __init__(self, probe: Probe) -> None:
        self._values = {
            key: pair
            for key, pairs in _SWITCHES.items()
            for pair in reversed(pairs)
            if _differ(*(probe.render([USER], True, **{key: value}) for value in pair))
        }
        self.on: Json = {key: on for key, (_, on) in self._values.items()}
        self._off: Json = {key: off for key, (off, _) in self._values.items()}
        self._efforts: dict[str, dict[str, str | None]] = {}
        for key in _EFFORT_KEYS:
            if key in probe.jinja.source:
                self._learn_efforts(probe, key)
        # Nemotron Nano v2 reads its switch from the messages, and takes it out of them.
        off, on = (probe.render([say("system", command), USER]) for command in _COMMANDS)
        self._commands = not self._off and _differ(off, on) and _COMMANDS[0] not in off
        self.can_stop = bool(self._off) or self._commands

    def variables(self, thinking: Thinking) -> Json:
        variables = {True: self.on, False: self._off, None: {}}[thinking.enabled].copy()
        effort = "none" if thinking.enabled is False else thinking.effort
        if effort in _BUDGETS and "thinking_budget" in self._values:
            variables["thinking_budget"] = _BUDGETS[effort]
        for key, words in self._efforts.items():
            if effort and (word := words.get(effort, effort)):
                variables[key] = word
        return variables

    def command(self, thinking: Thinking) -> str:
        """What to add to the system message."""
        if not self._commands or thinking.enabled is None:
            return ""
        return _COMMANDS[thinking.enabled]

    def _learn_efforts(self, probe: Probe, key: str) -> None:
        def render(word: str | None) -> str:
            return probe.render([USER], True, **self.on | ({key: word} if word else {}))

        def choose(words: tuple[str, ...], unlike: str | None) -> str | None:
            named = [word for word in words if re.search(f"[\"']{word}[\"']", probe.jinja.source)]
            return next(
                (w for w in (*named, words[-1], "high") if render(w) not in ("", unlike)), None
            )

        off = choose(_EFFORTS["none"], None)
        # Where the effort is the only switch, no other effort may come out as "off".
        stopped = render(off) if off in _OFF_WORDS and not self._values else None
        words = {effort: choose(words, stopped) for effort, words in _EFFORTS.items()}
        self._efforts[key] = words | {"none": None if off == "high" else off}
        if stopped:
            self._off[key] = off
            if stopped == render(None):
                self.on[key] = words["medium"]


def settle(thinking: Thinking, template_args: Json) -> Thinking:
    """A client that sets one family's switch in `template_args` means the same for this one."""
    if not (template_args or thinking.effort):
        return thinking
    by_effort = thinking.effort != "none" if thinking.effort else None
    wishes = (*map(template_args.get, _CLIENT_KEYS), thinking.enabled, by_effort)
    enabled = next((wish for wish in wishes if isinstance(wish, bool)), None)
    return Thinking(enabled, None if enabled and thinking.effort == "none" else thinking.effort)


def _differ(off: str, on: str) -> bool:
    return bool(off and on and off != on)
