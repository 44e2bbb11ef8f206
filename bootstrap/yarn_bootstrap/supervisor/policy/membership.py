"""The supervisor's picture of a run: who sits in which slot, and what has been achieved. Pure logic."""

from dataclasses import dataclass

from yarn_bootstrap.protocol.messages import PS, WORKER, Container, Heartbeat, Phase

Slot = tuple[str, int]
CHIEF: Slot = (WORKER, 0)


@dataclass
class Member:
    """A container that holds a slot. Times are on the supervisor's clock."""

    container: Container
    heartbeat: Heartbeat
    heard_at: float
    incarnation: int = 0  # of the task that it was last told to run
    started_at: float = 0.0
    leaving_since: float | None = None
    dismissed: bool = False
    pending_blame: dict[str, int] | None = None  # after an error: the beat that each ps must reach to be cleared of it

    @property
    def slot(self) -> Slot:
        return self.heartbeat.role, self.heartbeat.index

    @property
    def is_ps(self) -> bool:
        return self.heartbeat.role == PS

    @property
    def phase(self) -> str:
        """A report on an earlier incarnation says nothing of this one."""
        if not self.incarnation:
            return Phase.IDLE
        return self.heartbeat.phase if self.heartbeat.incarnation == self.incarnation else Phase.STARTING

    @property
    def at_work(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.WAITING, Phase.RUNNING, Phase.FAILED)

    def __str__(self) -> str:
        return f"{self.heartbeat.role} {self.heartbeat.index} on {self.heartbeat.host}"
