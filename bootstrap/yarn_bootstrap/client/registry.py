"""The runs that were started from this account, so that a name finds its run, and `status` needs no JVM."""

import dataclasses
import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from yarn_bootstrap import storage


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
    return Entry(**json.loads(file.read_text()))


def entries() -> list[Entry]:
    """Newest first."""
    return sorted(map(read, (home() / "runs").glob("[!.]*.json")), key=lambda entry: -entry.started)


def entry_of(run_id: str, name: str = "", ckp_dir: str | None = None) -> Entry:
    """Of an application that may have been submitted from elsewhere."""
    known = next((entry for entry in entries() if entry.id == run_id), None)
    entry = known or Entry(run_id, name, holds_name=bool(name), submitted_here=False)
    entry.ckp_dir = entry.ckp_dir or ckp_dir
    return entry
