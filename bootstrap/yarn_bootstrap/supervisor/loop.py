"""The loop that runs a Policy: it reads the store, carries out the decisions and keeps the record."""

import dataclasses
import logging
import socket
import time
from collections.abc import Callable
from typing import Any, Protocol

from yarn_bootstrap.errors import BootstrapError, ClusterError
from yarn_bootstrap.protocol import messages, rpc
from yarn_bootstrap.protocol.messages import WORKER, Container, DesiredState, Heartbeat, Phase, RunInfo
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.protocol.store import Store
from yarn_bootstrap.rundir import record
from yarn_bootstrap.supervisor.coordinator.service import Coordinator
from yarn_bootstrap.supervisor.deadlines import Deadlines
from yarn_bootstrap.supervisor.policy.machine import Outcome, Policy, Snapshot
from yarn_bootstrap.supervisor.provenance import Provenance
from yarn_bootstrap.supervisor.recorder import Recorder
from yarn_bootstrap.supervisor.status import describe

TICK_SECONDS = 0.1
STATUS_SECONDS = 0.5
LONGEST_TICK_SECONDS = 2.0  # when we ourselves were held up, the tasks' silence proves nothing
STORE_RETRY_SECONDS = 60
DISMISSED = DesiredState(exit_code=ClusterError.exit_code, reason="this container was given up")


class Containers(Protocol):
    def list(self) -> list[Container]:
        """Every container that was ever asked for."""

    def add(self, role: str, size: int) -> None: ...

    def remove(self, container: str) -> None:
        """End a container or withdraw its request, and free its slot. Idempotent."""


class Supervisor:
    def __init__(
        self,
        run_info: RunInfo,
        name: str,
        policy: Policy,
        store: Store,
        containers: Containers,
        coordinator: Coordinator,
    ):
        self._run_info, self._policy, self._store, self._containers = run_info, policy, store, containers
        self._coordinator = coordinator
        self._facts: dict[str, Any] = {
            "id": run_info.run_id,
            "name": name,
            "job": run_info.job,
            "args": run_info.args,
            "ckp_dir": None,
            "started": time.time(),
            "supervisor": {"address": run_info.coordinator, "host": socket.gethostname()},
        }
        self.provenance = Provenance()
        self.deadlines = Deadlines()
        self.recorder = Recorder(coordinator.log)
        self._record: record.RecordWriter | None = None
        self._sent: dict[str, DesiredState] = {}
        self._clock = 0.0

    def status(self) -> Status:
        earlier = self._record.earlier if self._record else None
        facts = self._facts | {"provenance": self.provenance.describe(self._coordinator.files)}
        return describe(self._policy, facts, self._coordinator.fraction(), earlier)

    def announce(self, **facts: Any) -> None:
        """Add to the status, from any thread."""
        self._facts.update(facts)

    def note(self, text: str) -> None:
        self._policy.totals.note(text)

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
            self._store.put(messages.RUN_INFO_KEY, dataclasses.asdict(self._run_info))
            if ckp_dir:
                self._take_directory(ckp_dir)
            self._loop(watch)
        except (BootstrapError, OSError) as error:
            self._policy.fail(str(error), getattr(error, "exit_code", BootstrapError.exit_code))
        self._coordinator.update(self._policy.generation, {})
        if drain:
            drain()
        return self._close()

    def _take_directory(self, ckp_dir: str) -> None:
        self._facts["ckp_dir"] = ckp_dir
        self._record = record.RecordWriter(ckp_dir, self.status())
        self._coordinator.files.update(self._record.files)
        earlier = self._record.earlier
        if earlier and earlier["state"] not in record.LIVE_STATES:
            # YARN retries every application that does not succeed. This one has had its say.
            self._policy.outcome = Outcome(earlier["state"], earlier["exit_code"], earlier["error"])
            return
        self.recorder.open(self._record.uri)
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
                if now - answered_at > STORE_RETRY_SECONDS:
                    raise
                logging.warning("%s; trying again", error)
            time.sleep(TICK_SECONDS + len(self._policy.members) / 1000)

    def _tick(self) -> None:
        policy, store = self._policy, self._store
        heartbeats = {name: Heartbeat(**fields) for name, fields in store.get_prefix(messages.HEARTBEAT_PREFIX).items()}
        containers = self._containers.list()
        requests = store.get_prefix(messages.REQUEST_PREFIX)
        if not self._record and (named := next((r.ckp_dir for r in heartbeats.values() if r.ckp_dir), None)):
            self._take_directory(named)
        if self._record and self._record.ousted:
            policy.fail(f"another run has taken over {self._facts['ckp_dir']}", ClusterError.exit_code)
        if policy.outcome:
            return
        started = (self._record and self._record.earlier) or self._facts
        is_due = self.deadlines.check(started["started"] + policy.limits.timeout, time.time(), self.note)
        stop = is_due or "stop" in requests
        if isinstance(requests.get("stop"), str):
            self.note(requests["stop"])
        snapshot = Snapshot(heartbeats, containers, bool(self._record), stop, requests.get("workers"))
        actions = policy.step(snapshot, self._clock)
        # Before any order goes out: a task may call the desk as soon as it has one.
        self._coordinator.update(policy.generation, policy.live())
        self._coordinator.set_hosts({member.heartbeat.host for member in policy.members.values()})
        if policy.outcome:
            return
        for name, member in policy.members.items():
            if member.phase == Phase.RUNNING:  # the others have yet to ask for the hosts
                actions.desired[name] = dataclasses.replace(
                    actions.desired[name], hosts_changed=self._coordinator.hosts_changed
                )
        self._send(actions.desired)
        for container in containers:
            if container.id in policy.gone and container.state != "ended":
                self._containers.remove(container.id)
        for name in heartbeats.keys() & policy.gone:
            self._send({name: DISMISSED})
            store.delete(messages.HEARTBEAT_PREFIX + name)
        for role, size in actions.add:
            self._containers.add(role, size)

    def _send(self, desired: dict[str, DesiredState]) -> None:
        for container, wanted in desired.items():
            if self._sent.get(container) != wanted:
                self._store.put(messages.DESIRED_PREFIX + container, dataclasses.asdict(wanted))
                self._sent[container] = wanted

    def _publish(self, watch: Callable[[Status], None] | None) -> None:
        status = self.status()
        self._store.put(messages.STATUS_KEY, status)
        if self._record:
            self._record.refresh(status, self._coordinator.files)
        if watch:
            watch(status)
        self.recorder.add(status)

    def _close(self) -> Status:
        try:
            if not self._facts["ckp_dir"]:
                self._take_directory(self._run_info.ckp_dir)
            if self._record:
                earlier = self._record.earlier
                if earlier and earlier["state"] not in record.LIVE_STATES:
                    return earlier
                self._facts |= {"page": self._close_recorder(), "tensorboard": None}
                self._record.close(self.status(), dict(self._coordinator.files))
        except (BootstrapError, OSError) as error:
            self.note(f"the run record could not be written: {error}")
        return self.status()

    def _close_recorder(self) -> str | None:
        """Before the record, so that whoever sees the run's end finds all of its log."""
        try:
            return self.recorder.close(self.status())
        except OSError as error:
            self.note(f"the run's log and page could not be written: {error}")
            return None

    def dismiss_all(self, status: Status) -> None:
        """Tell the containers, and whoever follows the run, how it ended."""
        self._store.put(messages.STATUS_KEY, status)
        reason = status["error"] or f"the run has {status['state']}"
        members = self._policy.members
        self._send(
            {
                c: DesiredState(member.incarnation, exit_code=status["exit_code"], reason=reason)
                for c, member in members.items()
            }
        )
