"""Finds a run that was started earlier."""

import re

from yarn_bootstrap import storage
from yarn_bootstrap.client import registry
from yarn_bootstrap.client.connection import Connection
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.rundir import name_claims, record
from yarn_bootstrap.storage import hadoop_conf, uris


def connect(entry: registry.Entry) -> Connection:
    if not entry.on_yarn:
        return Connection(entry)
    from yarn_bootstrap.client.yarn.connection import YarnConnection  # only here, since Skein is slow to import

    return YarnConnection(entry)


def _holder_of(name: str) -> registry.Entry | None:
    claim = name_claims.newest(name) if hadoop_conf.default_fs().startswith(uris.HADOOP_SCHEMES) else None
    held = claim and claim.run()
    return registry.entry_of(held["id"], name, held["ckp_dir"]) if held and held["id"] else None


def find(run: str) -> Connection:
    """By id, by name (the newest), or by checkpoint directory."""
    entry = next((entry for entry in registry.entries() if run in (entry.id, entry.name)), None)
    if entry is None and re.fullmatch(r"application_\d+_\d+", run):
        entry = registry.entry_of(run)
    if entry is None and run and (found := record.find(storage.qualify(run, on_cluster=False))):
        address = "" if found["id"].startswith("application_") else found["supervisor"]["address"]
        entry = registry.Entry(found["id"], found["name"] or "", address, storage.qualify(run, on_cluster=False))
        entry.submitted_here = not entry.on_yarn
    if entry is None or (entry.holds_name and run == entry.name):
        entry = _holder_of(run) or entry
    if entry is None:
        raise UsageError(
            f"no run has the id, name or checkpoint directory {run!r}. To list them: yarn-bootstrap status"
        )
    return connect(entry)
