"""What a run's tasks agree on, and the addresses of its hosts. Both outlive a lost ps. Pure logic."""

from collections.abc import Collection
from typing import Any


class SharedValues:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.hosts_changed = 0
        self._hosts: Collection[str] = ()
        self._addresses: dict[str, set[str]] = {}  # by host

    def set_hosts(self, hosts: Collection[str]) -> None:
        self.hosts_changed += any(host in self._addresses for host in set(hosts) ^ set(self._hosts))
        self._hosts = hosts

    def set_if_absent(self, caller: int, key: str, value: Any) -> Any:
        return self.values.get(key) if value is None else self.values.setdefault(key, value)

    def add_addresses(self, caller: int, host: str, addresses: list[str]) -> None:
        known = self._addresses.setdefault(host, set())
        self.hosts_changed += not known.issuperset(addresses)
        known.update(addresses)

    def addresses(self, caller: int) -> list[str]:
        return sorted({address for host in self._hosts for address in self._addresses.get(host, ())})
