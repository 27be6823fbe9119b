"""`server.profile = "fast"` stands for the settings that cost the least CPU."""

from typing import TypeVar

from pydantic import BaseModel

from proxy.config.settings import Settings

T = TypeVar("T", bound=BaseModel)


def with_profile(settings: Settings) -> Settings:
    if settings.server.profile != "fast":
        return settings
    models = tuple(
        model.model_copy(update={"connection": _unless_set(model.connection, reader="lean")})
        for model in settings.models
    )
    server = _unless_set(settings.server, http="uvicorn", flush_interval=0.1)
    logging = _unless_set(settings.logging, level="warning")
    return settings.model_copy(update={"server": server, "models": models, "logging": logging})


def _unless_set(table: T, **values: object) -> T:
    update = {key: value for key, value in values.items() if key not in table.model_fields_set}
    return table.model_copy(update=update)
