"""A server that lists several models gives one served model each.

The unnamed model's workers say what they offer, and their health checks keep that current. A model
is opened at its first request, since a server may list hundreds, and load one when asked about it.
"""

from collections.abc import Callable, Mapping

from proxy.app.served import ServedModel
from proxy.config.models import ModelSettings
from proxy.core.errors import Unavailable

_MAX_OPENED = 256


class Catalog:
    def __init__(self, unnamed: ServedModel, start: Callable[[ModelSettings], ServedModel]) -> None:
        self._unnamed = unnamed
        self.opened: dict[str, ServedModel] = {}
        self._start = start
        self._offered: Mapping[str, str] = {}

    @property
    def offered(self) -> Mapping[str, str]:
        """It outlasts an outage, in which a model is unavailable and not unknown."""
        self._offered = self._unnamed.pool.offered or self._offered
        return self._offered

    def open(self, name: str) -> ServedModel:
        """The model that the workers list under this name."""
        if name not in self.opened:
            if len(self.opened) >= _MAX_OPENED:
                raise Unavailable(f"The proxy already serves {_MAX_OPENED} of its workers' models.")
            own = {"name": name, "served_name": name, "aliases": ()}
            self.opened[name] = self._start(self._unnamed.settings.model_copy(update=own))
        return self.opened[name]

    def follow(self, previous: "Catalog") -> None:
        """After a reload that kept the unnamed model, keep the models that it had opened too."""
        if previous._unnamed.pool is self._unnamed.pool:
            self._offered = previous.offered
            for name in previous.opened:
                self.open(name)
