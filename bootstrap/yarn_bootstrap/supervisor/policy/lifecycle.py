"""How far a run is, and how it ends."""

from dataclasses import dataclass
from enum import IntEnum

from yarn_bootstrap.errors import STOPPED_EXIT_CODE, JobError
from yarn_bootstrap.protocol.config import RunConfig
from yarn_bootstrap.protocol.messages import EVALUATOR, WORKER, Fault, Phase
from yarn_bootstrap.supervisor.policy import explain
from yarn_bootstrap.supervisor.policy.membership import CHIEF, Membership
from yarn_bootstrap.supervisor.policy.totals import Totals

GRACE_SECONDS = 4  # for stacks to arrive, or a ps to leave

Stage = IntEnum("Stage", ["STARTING", "TRAINING", "STOPPING", "ENDING", "OVER"])


@dataclass(frozen=True)
class Outcome:
    state: str  # "succeeded", "failed" or "stopped"
    exit_code: int
    error: str | None = None


SUCCEEDED = Outcome("succeeded", 0)
STOPPED = Outcome("stopped", STOPPED_EXIT_CODE)


class Lifecycle:
    def __init__(self, config: RunConfig, members: Membership, totals: Totals) -> None:
        self.outcome: Outcome | None = None
        self.stop_since: float | None = None
        self._config, self._members, self._totals = config, members, totals
        self._ending: tuple[Outcome, float] | None = None

    @property
    def stage(self) -> Stage:
        if self.outcome or self._ending:
            return Stage.OVER if self.outcome else Stage.ENDING
        if self.stop_since is not None:
            return Stage.STOPPING
        return Stage.TRAINING if self._members.has_started else Stage.STARTING

    @property
    def is_hung(self) -> bool:
        return bool(self._ending and self._ending[0].error)

    def end(self, outcome: Outcome) -> None:
        """The first one stands."""
        self.outcome = self.outcome or outcome

    def fail(self, error: str, exit_code: int) -> None:
        self.end(Outcome("failed", exit_code, error))

    def fail_with_stacks(self, error: str, exit_code: int, now: float) -> None:
        self._ending = self._ending or (Outcome("failed", exit_code, error), now)

    def hear_stop(self, is_asked: bool, now: float) -> None:
        if self.stop_since is not None:
            return
        signalled = next(
            (m for m in self._members if m.heartbeat.wants_stop and m.incarnation == m.heartbeat.incarnation), None
        )
        if signalled:
            self._totals.note(f"{signalled} was sent a signal to stop, so the run stops")
        if signalled or is_asked:
            self.stop_since = now

    def check_end(self, now: float) -> None:
        members, config, workers = self._members, self._config, self._members.of(WORKER)
        if self.stage >= Stage.ENDING or any(member.phase == Phase.FAILED for member in members):
            return
        everyone = all((WORKER, index) in members.done for index in range(members.wanted[WORKER]))
        chief_decides = members.managed_session or config.chief or config.min_workers is not None
        # The workers of a plain job with a chief are servers, which never end.
        awaited = [] if config.chief else [*workers, *members.of(EVALUATOR)]
        if (everyone or (chief_decides and CHIEF in members.done)) and not any(member.at_work for member in awaited):
            self._ending = (SUCCEEDED, now)
        elif self.stop_since is not None and not any(members.is_finishing(m, now - self.stop_since) for m in workers):
            if any(member.phase == Phase.RUNNING for member in workers if member.slot == CHIEF):
                self._totals.note(explain.unsaved(members.managed_session, config.stop_timeout))
            self.end(STOPPED)

    def end_after_grace(self, now: float) -> None:
        """Before a success the ps get time to leave, and before a hang is reported the stacks get time to come."""
        if not self._ending or self.outcome:
            return
        outcome, late = self._ending[0], now - self._ending[1] > GRACE_SECONDS
        at_work = sorted((member for member in self._members if member.at_work), key=lambda member: member.slot)
        if outcome.error:
            if late or all(member.heartbeat.stacks for member in at_work):
                self.fail(explain.with_stacks(outcome.error, at_work), outcome.exit_code)
        elif raised := [m for m in at_work if m.phase == Phase.FAILED and m.heartbeat.fault == Fault.ERROR]:
            self.fail(explain.failure(raised[0]), JobError.exit_code)
        elif late or not at_work:
            self.end(outcome)
