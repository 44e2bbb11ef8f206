"""Every decision of a run, as a state machine over snapshots and a clock. It does no I/O.

Each part owns its state, and others change that only through its methods.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from yarn_bootstrap.protocol.config import RunConfig
from yarn_bootstrap.protocol.messages import Container, DesiredState, Heartbeat
from yarn_bootstrap.supervisor.policy.allocator import Allocator
from yarn_bootstrap.supervisor.policy.lifecycle import Lifecycle, Stage
from yarn_bootstrap.supervisor.policy.membership import Member, Membership
from yarn_bootstrap.supervisor.policy.recovery import Recovery
from yarn_bootstrap.supervisor.policy.totals import Totals
from yarn_bootstrap.supervisor.policy.watchdog import Watchdog


@dataclass(frozen=True)
class Snapshot:
    """Read the heartbeats before the containers: a slot's new holder is then never seen beside a live old one."""

    heartbeats: Mapping[str, Heartbeat]
    containers: Sequence[Container]
    may_start: bool = True  # the checkpoint directory is ours
    stop: bool = False
    workers: int | None = None


@dataclass(frozen=True)
class Actions:
    desired: dict[str, DesiredState]
    add: list[tuple[str, int]]  # role and size


class Policy:
    """Call `step` until `lifecycle` has an outcome. Without `recover`, any loss ends the run.

    `sizes` has each role's amounts of memory, and `start_hint` ends the error about a container that does not start.
    """

    def __init__(
        self, config: RunConfig, sizes: Mapping[str, Sequence[int]] = {}, recover: bool = True, start_hint: str = ""
    ) -> None:
        self.totals = Totals()
        self.members = Membership(config, self.totals, recover)
        self.lifecycle = Lifecycle(config, self.members, self.totals)
        self._recovery = Recovery(config, self.members, self.lifecycle, self.totals, sizes, start_hint)
        self._allocator = Allocator(self.members, self._recovery, self.totals)
        self._watchdog = Watchdog(config, self.members, self.lifecycle, self._recovery, self.totals)

    def step(self, snapshot: Snapshot, now: float) -> Actions:
        members, lifecycle, add = self.members, self.lifecycle, []
        joined = members.observe(snapshot.heartbeats, snapshot.containers, snapshot.workers, now)
        lifecycle.hear_stop(snapshot.stop, now)
        self._recovery.step(snapshot.containers, joined, now)
        lifecycle.check_end(now)
        if lifecycle.stage < Stage.STOPPING:
            add = self._allocator.resize(snapshot.containers, now)
            members.start_tasks(snapshot.may_start, now)
            self._watchdog.check(snapshot.containers, now)
        lifecycle.end_after_grace(now)
        return Actions({name: self._desired(member) for name, member in members.by_container.items()}, add)

    def _desired(self, member: Member) -> DesiredState:
        lifecycle = self.lifecycle
        if member.is_ps:
            finish = lifecycle.stage == Stage.ENDING and not lifecycle.is_hung
        else:
            finish = lifecycle.stop_since is not None or member.leaving_since is not None
        cluster = self.members.cluster_for(member)
        return DesiredState(member.incarnation, cluster, finish, lifecycle.is_hung, self.members.early_stop)
