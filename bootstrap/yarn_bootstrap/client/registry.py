"""The runs that were started from this account, so that a name finds its run, and `status` needs no JVM."""

import dataclasses
import json
import logging
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from yarn_bootstrap import storage

_TYPES = {"ckp_dir": str | None, "started": int | float}  # any other key has that of its default


@dataclass
class Entry:
    id: str
    name: str = ""
    address: str = ""  # of the store: a socket's path, or the application master
    ckp_dir: str | None = None
    python: str = ""  # what its containers run
    state: str = "pending"  # as last seen
    started: float = field(default_factory=time.time)
    holds_name: bool = False  # on HDFS, where a run from another machine may have followed it
    submitted_here: bool = True  # and so with this account's Skein certificate

    @property
    def on_yarn(self) -> bool:
        return self.id.startswith("application_")

    @property
    def file(self) -> Path:
        return home() / "runs" / f"{self.id}.json"

    @property
    def logs(self) -> Path:
        """What the processes of a local run print."""
        return home() / "logs" / self.id

    @property
    def last_status(self) -> Path:
        """Of a local run, which may have failed before it had a record."""
        return self.logs / "status.json"

    def save(self) -> None:
        data = json.dumps(dataclasses.asdict(self)).encode()
        storage.write_bytes(str(self.file), data, overwrite=True)

    def update(self, **changes: object) -> None:
        if any(getattr(self, name) != value for name, value in changes.items()):
            vars(self).update(changes)
            self.save()


def home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(os.environ.get("YARN_BOOTSTRAP_HOME") or Path(state, "yarn-bootstrap")).absolute()


def read(file: Path) -> Entry:
    """Keys that a later release has added are passed over. Raises ValueError if it is no entry."""
    found, blank = json.loads(file.read_text()), vars(Entry(""))
    known = {key: found[key] for key in blank if key in found} if isinstance(found, dict) else {}
    wrong = [key for key, value in known.items() if not isinstance(value, _TYPES.get(key, type(blank[key])))]
    if wrong or not known.get("id"):
        raise ValueError(f"it has no proper {wrong[0] if wrong else 'id'}")
    return Entry(**known)


def entries() -> list[Entry]:
    """Newest first."""
    found = []
    for file in (home() / "runs").glob("[!.]*.json"):
        try:
            found.append(read(file))
        except (OSError, ValueError) as error:
            logging.warning("%s is passed over, since it describes no run: %s", file, error)
    return sorted(found, key=lambda entry: -entry.started)


def entry_of(run_id: str, name: str = "", ckp_dir: str | None = None) -> Entry:
    """Of an application that may have been submitted from elsewhere."""
    known = next((entry for entry in entries() if entry.id == run_id), None)
    entry = known or Entry(run_id, name, holds_name=bool(name), submitted_here=False)
    entry.ckp_dir = entry.ckp_dir or ckp_dir
    return entry
