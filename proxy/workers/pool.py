"""The workers of one model: who they are, which are fit, and getting a round onto one.

Before its first output, a round that fails is sent to another worker. After that its backend may
`resume` it. A request that is itself at fault is never sent again, nor counted against a worker.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from proxy.config.models import ModelSettings
from proxy.core.errors import ConfigError, Overloaded, ProxyError, Unavailable, WorkerTimeout
from proxy.core.pace import Pace
from proxy.model import Model
from proxy.telemetry.account import account
from proxy.telemetry.metrics import WORKER_RETRIES
from proxy.telemetry.tracing import describe, note
from proxy.workers.adapter import Adapter, WorkerInfo
from proxy.workers.admission import Admission, Place, RetryBudget
from proxy.workers.discovery import addresses
from proxy.workers.engines import check_protocol
from proxy.workers.identity import Identity
from proxy.workers.lease import Lease, Piece, Send
from proxy.workers.routing import Hint, Router
from proxy.workers.worker import Worker

log = structlog.get_logger(__name__)

_FAILURES_TO_EJECT = 3
_BACKOFF = 0.05


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    name: str
    info: WorkerInfo | None
    """None while the worker is out of rotation, and `error` says why."""
    error: str | None
    active: int
    mismatched: bool = False
    """It is up, but its vocabulary is not the model's."""


class Pool:
    def __init__(self, settings: ModelSettings, flush_interval: Pace = 0) -> None:
        """Raises `ConfigError` for what no worker could put right by coming up."""
        check_protocol(settings)
        self._settings = settings
        self._flush_interval = flush_interval
        self._members: dict[str, dict[str | None, Worker]] = {url: {} for url in settings.workers}
        self._fit: list[Worker] = []
        self.only: str | None = None
        """A worker's name keeps rounds from all the others, so that this one can be tried."""
        self.loras: Collection[str] = ()
        """The workers' adapters. In an outage they stay, as unavailable and not unknown."""
        self._first: WorkerInfo | None = None
        self._identity: Identity | None = None
        self._outdated = False
        self._news = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._admission = Admission(settings.name, settings.pool)
        self._budget = RetryBudget()
        self._router = Router()
        self._retries = WORKER_RETRIES.labels(settings.name)

    def start(self) -> None:
        """Begin looking for the workers, which need not be up."""
        if not self._tasks:
            for url in self._members:
                self._start_following(url)

    def outlasts(self, urls: Sequence[str]) -> bool:
        """Whether it could go over to this list of workers without a gap in its service. It
        cannot if its workers are no longer what its model was loaded for."""
        if self._outdated or (not self._fit and any(w.mismatched for w in self.workers)):
            return False
        staying = [self._members[url].values() for url in urls if url in self._members]
        return any(not self._fit or any(w.error is None for w in each) for each in staying)

    def relist(self, urls: Sequence[str]) -> None:
        """Go over to this list of workers. Those that leave finish their rounds."""
        before = self._members
        self._members = {url: before.get(url, {}) for url in urls}
        for url in self._members.keys() - before.keys():
            self._start_following(url)
        for url in before.keys() - self._members.keys():
            for gone in before[url].values():
                gone.retire()
                self._changed(gone)

    def _start_following(self, url: str) -> None:
        # A request may be what starts a pool, and its ids do not belong in the pool's log lines.
        task = asyncio.create_task(self._follow(url, self._members[url]), context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def aclose(self) -> None:
        tasks, self._tasks = self._tasks, set()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._fit = []

    @property
    def ready(self) -> bool:
        return bool(self._fit)

    @property
    def queued(self) -> int:
        return self._admission.waiting.count

    @property
    def offered(self) -> dict[str, str]:
        """The models that the workers in rotation offer by name."""
        return dict(pair for worker in self._fit for pair in worker.adapter.offered.items())

    async def info(self) -> WorkerInfo:
        """What the first listed worker that is up says of itself. Waits until there is one."""
        await self._until(self._has_first)
        return self._fit[0].info

    async def expect(self, model: Model) -> None:
        """From now on, keep out the workers whose vocabulary is not this model's."""
        self._identity = Identity(model, self._settings)
        for worker in self._fit:
            worker.doubt()
        # A worker that does not answer stays doubtful, so no round reaches it unvetted.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.pool.health_timeout):
                await asyncio.gather(*(w.confirm() for w in self._fit), return_exceptions=True)

    async def status(self) -> list[WorkerStatus]:
        """Every worker's state. Waits until each has been checked once."""
        await self._until(
            lambda: all(self._members.values()) and all(w.checked for w in self.workers)
        )
        return [
            WorkerStatus(w.key, w.info if w.error is None else None, w.error, w.load, w.mismatched)
            for w in self.workers
        ]

    async def fetch_tokenizer(self, folder: Path) -> bool:
        """Write a worker's tokenizer files into `folder`. False if no worker offers them."""
        await self.info()
        failure: ProxyError | None = None
        for worker in self._fit:
            try:
                async with asyncio.timeout(self._settings.pool.silence_timeout):
                    if await worker.adapter.fetch_tokenizer(folder):
                        return True
            except TimeoutError:
                failure = WorkerTimeout("The worker did not send its tokenizer (silence_timeout).")
            except ProxyError as error:
                failure = error
        if failure is not None:
            raise failure
        return False

    def place(self) -> Place:
        return Place(self._admission)

    async def lease(self, hint: Hint, send: Send[Piece], kept: Place | None = None) -> Lease[Piece]:
        """Start a round, and return once it has output. The caller must close the lease. A round
        that may be resumed brings a place that is `kept`, and must leave that too."""
        place = kept or self.place()
        await place.take(hint.resumed, hint.caller)
        try:
            lease = await self._attempt(hint, send, resuming=False)
        except BaseException:
            place.leave()
            raise
        lease.on_end = partial(self._ended, hint, lease.worker, None if kept else place)
        return lease

    def may_resume(self, hint: Hint, error: ProxyError) -> bool:
        return _may_pass_elsewhere(error) and len(hint.lost) <= self._settings.pool.resumes

    async def resume(self, hint: Hint, send: Send[Piece], place: Place) -> Lease[Piece]:
        """A lease for the rest of a round. It waits for a worker, which may be one that returns."""
        await place.take(resumed=True, caller=hint.caller)
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._settings.pool.resume_timeout
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._until(lambda: bool(self._heirs(hint)))
            try:
                lease = await self._attempt(hint, send, resuming=True)
                lease.on_end = partial(self._ended, hint, lease.worker, None)
                return lease
            except ProxyError as error:
                if not self.may_resume(hint, error) or clock() >= deadline:
                    raise
            await asyncio.sleep(_BACKOFF * random.uniform(1, 8))

    def _heirs(self, hint: Hint) -> list[Worker]:
        """The workers that may take over a round. It may be what killed those that it lost, so
        after two it is kept from the last one that stands."""
        sound = [worker for worker in self._candidates(hint, []) if not worker.suspected]
        sound = [*filter(hint.suits, sound)] if hint.suits else sound
        known = [worker for worker in sound if worker in hint.lost or worker.key == hint.home]
        if len(hint.lost) > 1 and len(sound) == 1:
            return known
        return [worker for worker in sound if worker not in hint.lost] or known

    async def _attempt(self, hint: Hint, send: Send[Piece], resuming: bool) -> Lease[Piece]:
        tried: list[Worker] = []
        if not (workers := self._heirs(hint) if resuming else self._candidates(hint, tried)):
            raise Unavailable(f"No worker of model {self._settings.name} is up; try again soon.")
        self._budget.earn()
        noted, failed = account(), 0
        while True:
            worker = self._router.choose(hint, workers)
            adapter = worker.adapter
            noted.worker = worker.key
            describe("proxy.worker", worker.key)
            lease: Lease[Piece] = Lease(worker, self._settings.pool, self._flush_interval)
            try:
                await lease.begin(send)
            except ProxyError as error:
                if _is_workers_fault(error):
                    hint.lost.append(worker)
                if worker.adapter is adapter:
                    self._blame(worker, error)
                if resuming or not _may_pass_elsewhere(error):
                    raise
                failed += 1
                if worker.adapter is adapter:  # Otherwise it has a new connection by now.
                    tried.append(worker)
                if failed > self._settings.pool.retries or not self._candidates(hint, tried):
                    raise
                await asyncio.sleep(_BACKOFF * min(2**failed, 32) * random.uniform(0.5, 1))
                workers = self._candidates(hint, tried)
                # Moving off a worker that is out adds no load, so the budget does not limit it.
                loads = worker.error is None and worker in tried
                if not workers or (loads and not self._budget.spend()):
                    raise
                self._retries.inc()
                note("retry", worker=worker.key, error=error.code)
            else:
                noted.answered(new_round=not resuming)
                return lease

    def _candidates(self, hint: Hint, tried: list[Worker]) -> list[Worker]:
        workers = [worker for worker in self._fit if worker not in tried] if tried else self._fit
        if self.only:
            return [worker for worker in workers if worker.key == self.only]
        if hint.suits and any(map(hint.suits, self._fit)):
            workers = [*filter(hint.suits, workers)]
        if hint.grammar is None:
            return workers
        return [w for w in workers if hint.grammar in w.info.grammars] or workers

    def _ended(
        self, hint: Hint, worker: Worker, place: Place | None, error: ProxyError | None
    ) -> None:
        if place is not None:
            place.leave()
        if error is not None:
            hint.lost.append(worker)
            self._blame(worker, error)

    def _blame(self, worker: Worker, error: ProxyError) -> None:
        if not _may_pass_elsewhere(error):
            return
        cause = account().failed(worker.key, error)
        if worker.error is None:
            worker.last_error = time.time(), cause
        if not _is_workers_fault(error) or worker.error is not None:
            return
        name = self._settings.name
        log.warning("round failed", model=name, worker=worker.key, reason=error.code, cause=cause)
        worker.suspect()
        # The last worker leaves only on its health checks, or bad requests could stop the model.
        if worker.failures >= _FAILURES_TO_EJECT and len(self._fit) > 1:
            worker.eject(f"{worker.failures} rounds in a row failed ({error.code})")

    @property
    def workers(self) -> list[Worker]:
        return [worker for members in self._members.values() for worker in members.values()]

    def _has_first(self) -> bool:
        """While the tokenizer is to come from a worker, a quick one must not overtake the first."""
        if not self._fit or self._identity or self._fit[0].info.chat:
            return self.ready
        listed = (worker for each in self._members.values() for worker in each.values() or [None])
        return next(w for w in listed if not w or not w.checked or not w.error) is self._fit[0]

    async def _vet(
        self, adapter: Adapter, info: WorkerInfo, before: WorkerInfo, thorough: bool
    ) -> None:
        """The first worker decides the pool's kind, since the chain is built for that."""
        first = self._first = self._first or info
        if info.chat != first.chat:
            raise ConfigError(
                f"it speaks {info.protocol}, but this model is served over {first.protocol}; chat "
                "and token-level workers cannot share a model, so set `protocol` or split them"
            )
        if self._identity and not info.chat:
            await self._identity.verify(adapter, info, before, thorough)
            if (info.model, info.launch) != (before.model, before.launch):
                self._outdated = True
                fix = "Reload the proxy (SIGHUP) to follow its chat template and its flags."
                log.warning("worker changed", model=self._settings.name, now=info.model, fix=fix)

    def _changed(self, worker: Worker) -> None:
        self._fit = [worker for worker in self.workers if worker.error is None]
        if self._fit and self._settings.serve_adapters:
            self.loras = dict.fromkeys(name for each in self._fit for name in each.adapter.loras)
        self._news.set()
        if worker.error is not None and self._fit and not worker.resting:
            for work in worker.work:
                work.abandon()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._news.clear()
            await self._news.wait()

    async def _follow(self, url: str, members: dict[str | None, Worker]) -> None:
        """Keep a worker for each address that `url` stands for, while it is listed."""
        pool = self._settings.pool
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    wanted = await addresses(url, pool)
                except (OSError, UnicodeError):
                    # Known workers outlast a DNS outage. With none, the name's check tells why.
                    log.debug("name did not resolve", worker=url)
                    wanted = set(members) or {None}
                if self._members.get(url) is not members:
                    return
                for address in sorted(wanted - members.keys(), key=str):
                    members[address] = Worker(
                        url, address, self._settings, self._vet, self._changed
                    )
                    tasks.create_task(members[address].watch())
                # A worker that still serves stays until another can take over.
                relieved = any(members[address].error is None for address in wanted)
                for address in members.keys() - wanted:
                    if relieved or members[address].error is not None:
                        gone = members.pop(address)
                        gone.retire()
                        self._changed(gone)
                await asyncio.sleep(min(pool.health_interval, math.inf if self.ready else 1))


def _is_workers_fault(error: ProxyError) -> bool:
    return error.status >= 500


def _may_pass_elsewhere(error: ProxyError) -> bool:
    return _is_workers_fault(error) or isinstance(error, Overloaded)
