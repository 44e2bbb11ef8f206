"""The loop that runs a Policy: it reads the store, carries out the decisions and keeps the record."""

import dataclasses
import logging
import socket
import time
from collections.abc import Callable
from typing import Any, Protocol

from yarn_bootstrap.cluster import messages, record, rpc
from yarn_bootstrap.cluster.chronicle import Chronicle
from yarn_bootstrap.cluster.deadlines import Deadlines
from yarn_bootstrap.cluster.desk import Desk
from yarn_bootstrap.cluster.messages import WORKER, Briefing, Container, Orders, Phase, Report
from yarn_bootstrap.cluster.policy import Outcome, Policy, Snapshot
from yarn_bootstrap.cluster.provenance import Provenance
from yarn_bootstrap.cluster.status import Status, describe
from yarn_bootstrap.cluster.store import Store
from yarn_bootstrap.errors import BootstrapError, ClusterError

TICK_SECONDS = 0.1
STATUS_SECONDS = 0.5
LONGEST_TICK_SECONDS = 2.0  # when we ourselves were held up, the tasks' silence proves nothing
STORE_PATIENCE_SECONDS = 60
DISMISSED = Orders(exit_code=ClusterError.exit_code, reason="this container was given up")


class Containers(Protocol):
    def list(self) -> list[Container]:
        """Every container that was ever asked for."""

    def add(self, role: str, size: int) -> None: ...

    def remove(self, container: str) -> None:
        """End a container or withdraw its request, and free its slot. Idempotent."""


class Supervisor:
    def __init__(self, briefing: Briefing, name: str, policy: Policy, store: Store, containers: Containers, desk: Desk):
        self._briefing, self._policy, self._store, self._containers = briefing, policy, store, containers
        self._desk = desk
        self._facts: dict[str, Any] = {
            "id": briefing.run_id,
            "name": name,
            "job": briefing.job,
            "args": briefing.args,
            "ckp_dir": None,
            "started": time.time(),
            "supervisor": {"address": briefing.desk, "host": socket.gethostname()},
        }
        self.provenance = Provenance()
        self.deadlines = Deadlines()
        self.chronicle = Chronicle(desk.journal)
        self._keeper: record.Keeper | None = None
        self._sent: dict[str, Orders] = {}
        self._clock = 0.0

    def status(self) -> Status:
        earlier = self._keeper.earlier if self._keeper else None
        facts = self._facts | {"provenance": self.provenance.describe(self._desk.files)}
        return describe(self._policy, facts, self._desk.fraction(), earlier)

    def announce(self, **facts: Any) -> None:
        """Add to the status, from any thread."""
        self._facts.update(facts)

    def note(self, text: str) -> None:
        self._policy.tally.note(text)

    def run(
        self,
        ckp_dir: str | None,
        watch: Callable[[Status], None] | None = None,
        drain: Callable[[], None] | None = None,
    ) -> Status:
        """Block until the run is over, and return its last status. Without `ckp_dir`, the job is asked for it.

        `drain` is the last chance to add to the journal.
        """
        try:
            self._store.put(messages.BRIEFING_KEY, dataclasses.asdict(self._briefing))
            if ckp_dir:
                self._take_directory(ckp_dir)
            self._loop(watch)
        except (BootstrapError, OSError) as error:
            self._policy.fail(str(error), getattr(error, "exit_code", BootstrapError.exit_code))
        self._desk.update(self._policy.generation, {})
        if drain:
            drain()
        return self._close()

    def _take_directory(self, ckp_dir: str) -> None:
        self._facts["ckp_dir"] = ckp_dir
        self._keeper = record.Keeper(ckp_dir, self.status())
        self._desk.files.update(self._keeper.files)
        earlier = self._keeper.earlier
        if earlier and earlier["state"] not in record.LIVE_STATES:
            # YARN retries every application that does not succeed. This one has had its say.
            self._policy.outcome = Outcome(earlier["state"], earlier["exit_code"], earlier["error"])
            return
        self.chronicle.open(self._keeper.uri)
        if earlier:
            self._policy.wanted[WORKER] = earlier["wanted"][WORKER]

    def _loop(self, watch: Callable[[Status], None] | None) -> None:
        ticked_at = answered_at = time.monotonic()
        published_at = 0.0
        while not self._policy.outcome:
            now = time.monotonic()
            self._clock += min(now - ticked_at, LONGEST_TICK_SECONDS)
            ticked_at = now
            try:
                self._tick()
                if now - published_at > STATUS_SECONDS and not self._policy.outcome:
                    published_at = now
                    self._publish(watch)
                answered_at = now
            except rpc.Unreachable as error:
                if now - answered_at > STORE_PATIENCE_SECONDS:
                    raise
                logging.warning("%s; trying again", error)
            time.sleep(TICK_SECONDS + len(self._policy.seats) / 1000)

    def _tick(self) -> None:
        policy, store = self._policy, self._store
        reports = {name: Report(**fields) for name, fields in store.get_prefix(messages.REPORT_PREFIX).items()}
        containers = self._containers.list()
        requests = store.get_prefix(messages.REQUEST_PREFIX)
        if not self._keeper and (named := next((r.ckp_dir for r in reports.values() if r.ckp_dir), None)):
            self._take_directory(named)
        if self._keeper and self._keeper.ousted:
            policy.fail(f"another run has taken over {self._facts['ckp_dir']}", ClusterError.exit_code)
        if policy.outcome:
            return
        started = (self._keeper and self._keeper.earlier) or self._facts
        is_due = self.deadlines.check(started["started"] + policy.limits.timeout, time.time(), self.note)
        stop = is_due or "stop" in requests
        if isinstance(requests.get("stop"), str):
            self.note(requests["stop"])
        snapshot = Snapshot(reports, containers, bool(self._keeper), stop, requests.get("workers"))
        actions = policy.step(snapshot, self._clock)
        # Before any order goes out: a task may call the desk as soon as it has one.
        self._desk.update(policy.generation, policy.live())
        self._desk.set_hosts({seat.report.host for seat in policy.seats.values()})
        if policy.outcome:
            return
        for name, seat in policy.seats.items():
            if seat.phase == Phase.RUNNING:  # the others have yet to ask for the hosts
                actions.orders[name] = dataclasses.replace(actions.orders[name], hosts_changed=self._desk.hosts_changed)
        self._send(actions.orders)
        for container in containers:
            if container.id in policy.gone and container.state != "ended":
                self._containers.remove(container.id)
        for name in reports.keys() & policy.gone:
            self._send({name: DISMISSED})
            store.delete(messages.REPORT_PREFIX + name)
        for role, size in actions.add:
            self._containers.add(role, size)

    def _send(self, orders: dict[str, Orders]) -> None:
        for container, wanted in orders.items():
            if self._sent.get(container) != wanted:
                self._store.put(messages.ORDERS_PREFIX + container, dataclasses.asdict(wanted))
                self._sent[container] = wanted

    def _publish(self, watch: Callable[[Status], None] | None) -> None:
        status = self.status()
        self._store.put(messages.STATUS_KEY, status)
        if self._keeper:
            self._keeper.refresh(status, self._desk.files)
        if watch:
            watch(status)
        self.chronicle.add(status)

    def _close(self) -> Status:
        try:
            if not self._facts["ckp_dir"]:
                self._take_directory(self._briefing.ckp_dir)
            if self._keeper:
                earlier = self._keeper.earlier
                if earlier and earlier["state"] not in record.LIVE_STATES:
                    return earlier
                self._facts |= {"page": self._close_chronicle(), "tensorboard": None}
                self._keeper.close(self.status(), dict(self._desk.files))
        except (BootstrapError, OSError) as error:
            self.note(f"the run record could not be written: {error}")
        return self.status()

    def _close_chronicle(self) -> str | None:
        """Before the record, so that whoever sees the run's end finds all of its log."""
        try:
            return self.chronicle.close(self.status())
        except OSError as error:
            self.note(f"the run's log and page could not be written: {error}")
            return None

    def dismiss_all(self, status: Status) -> None:
        """Tell the containers, and whoever follows the run, how it ended."""
        self._store.put(messages.STATUS_KEY, status)
        reason = status["error"] or f"the run has {status['state']}"
        seats = self._policy.seats
        self._send(
            {c: Orders(seat.incarnation, exit_code=status["exit_code"], reason=reason) for c, seat in seats.items()}
        )
