"""Sends a request to another model when its own is down or busy. Load it before `routing`."""

from dataclasses import replace

from pydantic import BaseModel

from proxy import ConfigError, Context, Next, ProxyError, Request, Stream


class Fallback:
    class Settings(BaseModel):
        model: str

    def __init__(self, settings: Settings, context: Context) -> None:
        if settings.model not in (model.name for model in context.config.models):
            raise ConfigError(f"the fallback model {settings.model!r} is not among the [[models]]")
        self.model = settings.model
        self.log = context.log

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        try:
            return await call_next(request)
        except ProxyError as error:
            # Another model would refuse a bad request too.
            if request.model == self.model or not (error.status == 429 or error.status > 500):
                raise
            self.log.warning("falling back", to=self.model, cause=error.code)
        stream = await call_next(replace(request, model=self.model))
        stream.warnings.append(f"answered by the fallback model {self.model}")
        return stream
