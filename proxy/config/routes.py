"""`[routes]`: the engines' own routes that clients may use through the proxy."""

import re
from typing import Annotated

from pydantic import AfterValidator

TOKENIZE, DETOKENIZE, ENGINE_METRICS = "/tokenize", "/detokenize", "/metrics/engine"
DEFAULTS = dict.fromkeys(("/v1/embeddings", "/v1/rerank", "/v1/score", TOKENIZE, DETOKENIZE), True)

_PATH = re.compile(r"(/[\w-][\w.:-]*)+", re.ASCII)
_OWN = re.compile(
    r"/(health|ready|metrics|status|v1/(chat/completions|completions|responses|messages|models))"
    r"(/.*)?"
)


def _with_defaults(routes: dict[str, bool]) -> dict[str, bool]:
    for path, passes in routes.items():
        if not _PATH.fullmatch(path):
            raise ValueError(f'{path!r} is not a whole path such as "/v1/classify"')
        if _OWN.fullmatch(path) and path != ENGINE_METRICS:
            raise ValueError(f"the proxy serves {path} itself")
        # Taken in silence, a misspelt path would leave the real one open.
        if not passes and path not in (*DEFAULTS, ENGINE_METRICS):
            raise ValueError(f"{path} is closed already; the open ones are {', '.join(DEFAULTS)}")
    return DEFAULTS | routes


Routes = Annotated[dict[str, bool], AfterValidator(_with_defaults)]
