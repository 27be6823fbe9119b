"""`[formats]`: model families that the operator declares."""

from proxy.config.base import Table


class FormatsSettings(Table):
    pass
