"""Which containers to ask for, and which to give back."""

from collections.abc import Sequence

from yarn_bootstrap.protocol.messages import PS, ROLES, WORKER, Container, Phase
from yarn_bootstrap.supervisor.policy.failed_starts import FailedStarts
from yarn_bootstrap.supervisor.policy.membership import CHIEF, Member, Membership
from yarn_bootstrap.supervisor.policy.recovery import Recovery
from yarn_bootstrap.supervisor.policy.totals import Totals

PS_FIRST_SECONDS, MAKE_ROOM_SECONDS = 8, 30


class Allocator:
    def __init__(self, members: Membership, recovery: Recovery, failed_starts: FailedStarts, totals: Totals) -> None:
        self._members, self._recovery, self._failed_starts, self._totals = members, recovery, failed_starts, totals
        self._squeezed_since = self._made_room_at = self._chief_seen_at = 0.0

    def resize(self, containers: Sequence[Container], now: float) -> list[tuple[str, int]]:
        """Returns the role and size of each container to ask for."""
        members, add = self._members, []
        members.shrink(now)
        if members.recover:
            self._replace_chief(now, MAKE_ROOM_SECONDS, members.of(WORKER))
        ps_first = members.recover and self._make_room(containers, now)
        for role in ROLES if members.recover else ():
            held = [c for c in containers if c.role == role and c.id not in members.gone]
            wanted = 0 if ps_first and role != PS else members.wanted[role]
            add += self._requests(role, wanted - len(held), now)
            staying = len(held) - sum(member.leaving_since is not None for member in members.of(role))
            for container in [c for c in held if c.state == "requested"][: max(0, staying - wanted)]:
                members.dismiss(container.id)
        return add

    def find_chief(self, containers: Sequence[Container], now: float) -> list[tuple[str, int]]:
        """For a run that is stopping, and has yet to save. A worker that does not train has a container to give."""
        members = self._members
        idle = [each for each in members.of(WORKER) if each.phase != Phase.RUNNING and not each.has_failed_at_work]
        self._replace_chief(now, 0, idle)
        return self._requests(WORKER, 1 - sum(c.role == WORKER and c.id not in members.gone for c in containers), now)

    def _requests(self, role: str, count: int, now: float) -> list[tuple[str, int]]:
        return [(role, self._recovery.size[role])] * count if self._failed_starts.may_request(role, now) else []

    def _replace_chief(self, now: float, patience: float, workers: Sequence[Member]) -> None:
        """The queue may be full, or a broken node may get each new container."""
        members = self._members
        if CHIEF in members.done or any(member.slot == CHIEF for member in members):
            self._chief_seen_at = now
        elif workers and now - self._chief_seen_at >= patience:
            worker = max(workers, key=lambda worker: (not worker.at_work, worker.index))
            self._totals.note(f"{worker} gave up its container to the chief")
            members.promote(worker, now)

    def _make_room(self, containers: Sequence[Container], now: float) -> bool:
        """On a full queue, workers give way to a ps. Returns whether their requests must be withdrawn.

        YARN serves our requests in order, so a worker's that does not fit holds up every later one.
        """
        members = self._members
        workers = sorted(members.of(WORKER), key=lambda member: member.slot)
        if not any(c.role == PS and c.state == "requested" and c.id not in members.gone for c in containers):
            self._squeezed_since = self._made_room_at = now
        elif now - self._made_room_at > MAKE_ROOM_SECONDS and len(workers) > members.workers_needed():
            self._made_room_at = now
            self._totals.note(f"{workers[-1]} gave up its container, to make room for a ps")
            members.dismiss(workers[-1].container.id)
        return now - self._squeezed_since > PS_FIRST_SECONDS
