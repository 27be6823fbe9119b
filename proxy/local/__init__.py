"""A small real worker for machines without a GPU: `python -m proxy.local`.

It runs a Hugging Face model with transformers and speaks vLLM's gRPC protocol, so the proxy treats
it like any other worker. This module and `__main__` import no torch.
"""

from importlib.util import find_spec

from proxy.core.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def require_extra(*modules: str) -> None:
    """Raise unless the worker's libraries, and `modules`, are installed."""
    needed = ("torch", "transformers", "xgrammar", *modules)
    if missing := [name for name in needed if find_spec(name) is None]:
        raise ConfigError(
            f"the embedded worker needs the `local` extra (missing: {', '.join(missing)}). "
            "In the checkout, run `make demo`, or pip install '.[local]'"
        )
