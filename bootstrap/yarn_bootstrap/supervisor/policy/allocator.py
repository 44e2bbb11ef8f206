"""Which containers to ask for, and which to give back."""

from collections.abc import Sequence

from yarn_bootstrap.protocol.messages import PS, ROLES, WORKER, Container
from yarn_bootstrap.supervisor.policy.membership import CHIEF, Membership
from yarn_bootstrap.supervisor.policy.recovery import Recovery
from yarn_bootstrap.supervisor.policy.totals import Totals

PS_FIRST_SECONDS, MAKE_ROOM_SECONDS = 8, 30


class Allocator:
    def __init__(self, members: Membership, recovery: Recovery, totals: Totals) -> None:
        self._members, self._recovery, self._totals = members, recovery, totals
        self._squeezed_since = self._made_room_at = 0.0

    def resize(self, containers: Sequence[Container], now: float) -> list[tuple[str, int]]:
        """Returns the role and size of each container to ask for."""
        members, add = self._members, []
        members.shrink(now)
        ps_first = members.recover and self._make_room(containers, now)
        for role in ROLES if members.recover else ():
            held = [c for c in containers if c.role == role and c.id not in members.gone]
            wanted = 0 if ps_first and role != PS else members.wanted[role]
            add += [(role, self._recovery.size[role])] * (wanted - len(held))
            staying = len(held) - sum(member.leaving_since is not None for member in members.of(role))
            for container in [c for c in held if c.state == "requested"][: max(0, staying - wanted)]:
                members.dismiss(container.id)
        return add

    def _make_room(self, containers: Sequence[Container], now: float) -> bool:
        """On a full queue, workers give way to a ps or the chief. Returns whether their requests must be withdrawn.

        YARN serves our requests in order, so a worker's that does not fit holds up every later one.
        """
        members = self._members
        requested = {c.role for c in containers if c.state == "requested" and c.id not in members.gone}
        workers = sorted(members.of(WORKER), key=lambda member: member.slot)
        chiefless = bool(WORKER in requested and workers and workers[0].slot != CHIEF and CHIEF not in members.done)
        if not (PS in requested or chiefless):
            self._squeezed_since = self._made_room_at = now
        elif now - self._made_room_at > MAKE_ROOM_SECONDS and len(workers) > members.workers_needed() - chiefless:
            self._made_room_at = now
            self._totals.note(f"{workers[-1]} gave up its container, to make room for a ps or the chief")
            members.dismiss(workers[-1].container.id)
        return PS in requested and now - self._squeezed_since > PS_FIRST_SECONDS
