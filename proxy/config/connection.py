"""`[models.connection]`: how workers are addressed and reached."""

from pydantic import SecretStr

from proxy.config.base import LocalFile, Table

WorkerUrl = str


class ConnectionSettings(Table):
    api_key: SecretStr | None = None
    ca_file: LocalFile | None = None
    cert_file: LocalFile | None = None
    key_file: LocalFile | None = None
