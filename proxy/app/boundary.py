"""What holds around a third party's middleware, whatever it does. Without one, it costs nothing."""

from dataclasses import replace
from typing import Any

from proxy.core.errors import ContextOverflow, InvalidRequest
from proxy.core.request import Request
from proxy.core.stream import Middleware, Next, Stream


def bounded(name: str, plugin: Middleware, may_route: bool) -> Middleware:
    """The model changes only where it `may_route`, and no warning from below is lost."""

    async def call(request: Request, call_next: Next) -> Stream:
        request = _with_older_names(request)
        warnings: list[str] = []
        returned = False

        async def onward(passed: Request) -> Stream:
            nonlocal warnings
            given = _older_names(request)
            if changed := {k: v for k, v in _older_names(passed).items() if v is not given[k]}:
                passed = replace(passed, round=replace(passed.round, **changed))
            if may_route or passed.model == request.model:
                stream = await call_next(passed)
            else:
                stream = await call_next(replace(passed, model=request.model))
                stream.warnings.append(
                    f'{name} changed the model, which was ignored: that needs before = "routing"'
                )
            if returned:
                warnings += stream.warnings
            else:
                warnings = stream.warnings  # The list itself, since later rounds add to it.
            return stream

        try:
            stream = await plugin(request, onward)
        except InvalidRequest as error:
            if type(error) is InvalidRequest and error.code == ContextOverflow.code:
                raise ContextOverflow(error.message, param=error.param) from error
            raise
        returned = True
        if stream.warnings is not warnings:
            warnings += [text for text in stream.warnings if text not in warnings]
            stream.warnings = warnings
        return stream

    return call


def _older_names(request: Request) -> dict[str, Any]:
    """Four fields of `Round` also stand where plugins found them before there was one."""
    return {
        "resumed": request.resumed,
        "previous": request.previous,
        "narrow": request.tool_choice.narrow,
        "reserve": request.sampling.reserve,
    }


def _with_older_names(request: Request) -> Request:
    round = request.round
    if all(value is getattr(round, name) for name, value in _older_names(request).items()):
        return request
    return replace(
        request,
        resumed=round.resumed,
        previous=round.previous,
        tool_choice=replace(request.tool_choice, narrow=round.narrow),
        sampling=replace(request.sampling, reserve=round.reserve),
    )
