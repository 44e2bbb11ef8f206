"""What a run's tasks agree on, and the addresses of its tasks and hosts. All outlive a lost ps. Pure logic."""

import operator
from collections.abc import Collection, Mapping
from typing import Any


class SharedValues:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.hosts_changed = 0
        self._hosts: Collection[str] = ()
        self._addresses: dict[str, set[str]] = {}  # by host
        self._locks: dict[str, int] = {}
        self._counters: dict[str, list[int]] = {}
        self._cluster: Mapping[str, list[str]] = {}

    def set_places(self, hosts: Collection[str], cluster: Mapping[str, list[str]]) -> None:
        self.hosts_changed += any(host in self._addresses for host in set(hosts) ^ set(self._hosts))
        self._hosts, self._cluster = hosts, cluster

    def set_if_absent(self, caller: int, key: str, value: Any) -> Any:
        return self.values.get(key) if value is None else self.values.setdefault(key, value)

    def lock(self, caller: int, key: str) -> bool:
        return self._locks.setdefault(key, caller) == caller

    def unlock(self, caller: int, key: str) -> None:
        if self._locks.get(key) == caller:
            del self._locks[key]

    def add(self, caller: int, key: str, numbers: list[int]) -> list[int]:
        self._counters[key] = list(map(operator.add, self._counters.get(key, [0] * len(numbers)), numbers))
        return self._counters[key]

    def release(self, holder: int) -> None:
        self._locks = {key: held_by for key, held_by in self._locks.items() if held_by != holder}

    def cluster(self, caller: int) -> dict[str, list[str]]:
        return dict(self._cluster)

    def add_addresses(self, caller: int, host: str, addresses: list[str]) -> None:
        known = self._addresses.setdefault(host, set())
        self.hosts_changed += not known.issuperset(addresses)
        known.update(addresses)

    def addresses(self, caller: int) -> list[str]:
        return sorted({address for host in self._hosts for address in self._addresses.get(host, ())})
