"""A request's adapter, priority and cache salt, as one worker can take them.

An adapter changes the answer and a salt guards a secret, so neither is ever left out. A priority
changes only the wait, so a worker that has no field for it gets the request all the same.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from proxy.core.errors import InvalidRequest
from proxy.core.request import ADAPTER_FIELDS, PLAIN, Json, Serving
from proxy.workers.engines.base import Engine
from proxy.workers.worker import Worker


def suits(serving: Serving) -> Callable[[Worker], bool] | None:
    """Which workers can honour it. None if all can."""
    if serving.adapter is None and serving.salt is None:
        return None
    return partial(_suits, serving)


def fitted(serving: Serving, worker: Worker) -> Serving:
    """What to send to this worker. Raises `InvalidRequest` if that would not do."""
    if serving is PLAIN:
        return serving
    if refusal := _refusal(serving, worker):
        raise refusal
    order, priority = worker.info.priorities, serving.priority
    if serving.rank is not None:
        priority = {"lower_first": -serving.rank, "higher_first": serving.rank}.get(order or "")
    return replace(serving, priority=priority if order else None)


def with_serving(body: Json, serving: Serving, worker: Worker) -> Json:
    """For a body that holds a client's fields. Its own choice of adapter stays, if it made one."""
    assert isinstance(worker.adapter, Engine)
    chosen = {key: body[key] for key in ADAPTER_FIELDS if body.get(key) and not serving.adapter}
    return body | worker.adapter.serving_fields(fitted(serving, worker)) | chosen


def unmet(serving: Serving, worker: Worker) -> list[str]:
    """Warnings of what the request asks for, and may not get."""
    warnings = []
    if serving.priority and serving.rank is not None:
        warnings.append("priority was ignored: the proxy's configuration sets this caller's")
    elif serving.priority and not worker.info.priorities:
        warnings.append(f"priority was ignored: {_kind(worker)} cannot carry it")
    if serving.salt and worker.info.salts is None:
        warnings.append("cache_salt was passed on, but the upstream is not known to honour it")
    return warnings


def _suits(serving: Serving, worker: Worker) -> bool:
    return _refusal(serving, worker) is None


def _refusal(serving: Serving, worker: Worker) -> InvalidRequest | None:
    if serving.adapter and serving.adapter not in worker.adapter.loras:
        return InvalidRequest(f"No worker has the adapter {serving.adapter!r} now.", param="model")
    salts = worker.info.salts
    if serving.salt and (salts is False or (salts is None and serving.salt_imposed)):
        whose = "This caller's cache_salt" if serving.salt_imposed else "cache_salt"
        message = f"{whose} cannot be honoured: {_kind(worker)} is not known to keep caches apart."
        return InvalidRequest(message, param="cache_salt")
    return None


def _kind(worker: Worker) -> str:
    return "this model's upstream" if worker.info.chat else "this worker's protocol"
