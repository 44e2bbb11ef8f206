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

    def save(self) -> None:
        data = json.dumps(dataclasses.asdict(self)).encode()
        storage.write_bytes(str(home() / "runs" / f"{self.id}.json"), data, overwrite=True)

    def update(self, **changes: object) -> None:
        if any(getattr(self, name) != value for name, value in changes.items()):
            vars(self).update(changes)
            self.save()


def home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(os.environ.get("YARN_BOOTSTRAP_HOME") or Path(state, "yarn-bootstrap")).absolute()


def entries() -> list[Entry]:
    """Newest first."""
    found = [Entry(**json.loads(path.read_text())) for path in (home() / "runs").glob("[!.]*.json")]
    return sorted(found, key=lambda entry: -entry.started)
