"""A run's provenance: what its client knew, and what its tasks agreed on."""

import shlex
from collections.abc import Mapping
from typing import Any

from yarn_bootstrap.protocol.messages import INIT_KEY, INPUTS_PREFIX, SNAPSHOTS_PREFIX
from yarn_bootstrap.storage.documents import digest

LISTED_FILES = 100  # the status is sent twice a second; the record's .inputs file has them all


class Provenance:
    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = known
        self._inputs: tuple[int, dict[str, Any] | None] = 0, None

    def describe(self, agreed: Mapping[str, Any]) -> dict[str, Any]:
        listings = [sizes for key, sizes in list(agreed.items()) if key.startswith(INPUTS_PREFIX)]
        if len(listings) != self._inputs[0]:
            sizes = dict(sorted(pair for each in listings for pair in each.items()))
            summary = {"count": len(sizes), "bytes": sum(sizes.values()), "hash": digest(sizes)}
            self._inputs = len(listings), summary | {"files": list(sizes)[:LISTED_FILES]}
        known, model = dict(self._known), agreed.get(INIT_KEY)
        pins = (each for key, each in list(agreed.items()) if key.startswith(SNAPSHOTS_PREFIX))
        snapshots = {table: pin["version"] for each in pins for table, pin in each.items()}
        if command := known.get("command"):  # with the very model, where a folder that has moved on since was named
            pinned = (f"--init_from={model}" if model and arg.startswith("--init_from=") else arg for arg in command)
            has_version = any(arg.replace("-", "_").startswith(("__data_version", "__data_as_of")) for arg in command)
            own = [version for table, version in snapshots.items() if f"--data_dir={table}" in command]
            known["command"] = shlex.join([*pinned, *(f"--data_version={each}" for each in own if not has_version)])
        return known | {"inputs": self._inputs[1], "init_from": model} | ({"snapshots": snapshots} if snapshots else {})
