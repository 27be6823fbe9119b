import pytest
from pydantic import ValidationError

from proxy.config.connection import ConnectionSettings
from proxy.config.models import ModelSettings


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" GRPC://Worker:50051/ ", "grpc://worker:50051"),
        ("grpcs://worker.example", "grpcs://worker.example"),
        ("grpc://[::1]:50051", "grpc://[::1]:50051"),
        ("http://my_worker:8000/v1/", "http://my_worker:8000"),
        ("http://worker/v1/chat/completions", "http://worker"),
        ("https://api.example/Team/v1", "https://api.example/Team"),
        ("https://api.example/v1beta/openai/", "https://api.example/v1beta/openai"),
        ("https://api.example/v2/models/a/v1", "https://api.example/v2/models/a/v1"),
        ("http+unix:///run/Worker.sock", "http+unix:///run/Worker.sock"),
    ],
)
def test_a_url_has_one_spelling(written, meant):
    assert ModelSettings(name="model", workers=[written, meant]).workers == (meant, meant)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("worker:8000", "starts with one of grpc://"),
        ("user:secret@worker:8000", "starts with one of"),
        ("unix:///run/worker.sock", r"grpc\+unix://"),
        ("grpc+unix://worker.sock", "absolute path"),
        ("http://user:secret@worker", "connection.api_key"),
        ("http://user:secret/1@worker", "connection.api_key"),
        ("https://worker/v1?key=secret", "connection.api_key"),
        ("http://user:secret", "host or port"),
        ("http://worker:99999", "host or port"),
        ("http://::1:8000", "IPv6"),
        ("http://", "not valid"),
        ("http://a,b:8000", "not valid"),
        ("grpc://worker", "needs a port"),
        ("grpc://worker:1/path", "no path"),
    ],
)
def test_a_bad_url_is_explained_and_not_repeated(url, words):
    with pytest.raises(ValidationError, match=words) as caught:
        ModelSettings(name="model", workers=[url])
    assert "secret" not in str(caught.value)


def test_keys_and_certificates():
    assert ConnectionSettings(api_key="").api_key is None
    with pytest.raises(ValidationError, match="printable ASCII"):
        ConnectionSettings(api_key="two\nlines")
    with pytest.raises(ValidationError, match="key_file needs cert_file"):
        ConnectionSettings(key_file=__file__)
