"""The folder of predictions. It is put together in a hidden one beside it, and appears by one rename."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from yarn_bootstrap import storage
from yarn_bootstrap.data import skipped
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.predict.config import PredictConfig
from yarn_bootstrap.storage import staging

VERSION = 1
SUCCESS = "_SUCCESS"
GROUP_BYTES = 32 << 20
_OUR_NAMES = re.compile(r"_SUCCESS|part-\d{5,}\.parquet")


def receipt(dest: str) -> dict[str, Any]:
    """What `predict` wrote into a folder's _SUCCESS. It is empty for any other folder."""
    entry = storage.stat(dest)
    marker = entry and entry.is_dir and storage.stat(storage.join(dest, SUCCESS))
    with contextlib.suppress(ValueError):  # Spark's is empty
        found = json.loads(storage.read_bytes(marker.uri)) if marker else None
        if isinstance(found, dict) and found.get("by") == "yarn-bootstrap predict":
            return found
    return {}


def refuse_to_replace(config: PredictConfig) -> None:
    dest, entry = config.dest, storage.stat(config.dest)
    names = [storage.name(inside.uri) for inside in storage.listdir(dest)] if entry and entry.is_dir else []
    if entry is None or (entry.is_dir and not names):
        return
    if not receipt(dest) or not all(map(_OUR_NAMES.fullmatch, names)):
        raise DataError(f"cannot write {dest}: it already exists, and is not from `predict`. Name a new folder.")
    if not config.overwrite:
        raise DataError(f"cannot write {dest}: it already exists. Name a new folder, or give --overwrite.")


class Destination:
    """Each step may be done again, by whoever replaces a lost worker. `fence` raises if this one has been replaced."""

    def __init__(self, config: PredictConfig, run_id: str, fence: Callable[[], object] = lambda: None) -> None:
        self._config, self._run_id, self._fence = config, run_id, fence
        self.stage = staging.Stage(storage.parent(config.dest), run_id)
        self._parts = self.stage.new

    def is_published(self) -> bool:
        return receipt(self._config.dest).get("run") == self._run_id

    def _counts(self, number: int) -> str:
        return storage.join(self.stage.uri, f"{number}.json")

    def has_part(self, number: int) -> bool:
        return storage.stat(self._counts(number)) is not None

    def write_part(self, number: int, pieces: Iterable[tuple[pa.Table | None, int]]) -> None:
        """`pieces` has the rows, and how many were skipped before them. The counts come last, and mark it as done."""
        counts = {"records": 0, "skipped": 0}
        temporary = staging.hidden_name(self.stage.uri)
        with contextlib.ExitStack() as stack:
            writer, held, size = None, [], 0
            for table, left_out in pieces:
                counts["skipped"] += left_out
                if table is None:
                    continue
                if writer is None:
                    file = stack.enter_context(storage.open_output(temporary))
                    writer = stack.enter_context(pyarrow.parquet.ParquetWriter(file, table.schema))
                held.append(table)
                counts["records"], size = counts["records"] + table.num_rows, size + table.nbytes
                if size >= GROUP_BYTES:
                    writer.write(pa.concat_tables(held))
                    held, size = [], 0
            if writer and held:
                writer.write(pa.concat_tables(held))
        self._fence()
        if writer:
            storage.makedirs(self._parts)
            storage.rename(temporary, storage.join(self._parts, f"part-{number:05}.parquet"), overwrite=True)
        storage.write_bytes(self._counts(number), json.dumps(counts).encode(), overwrite=True)

    def publish(self, parts: int, note: Callable[[str], None] = logging.warning) -> None:
        config, counts = self._config, [json.loads(storage.read_bytes(self._counts(number))) for number in range(parts)]
        totals = {name: sum(each[name] for each in counts) for name in ("records", "skipped")}
        if not totals["records"]:
            raise DataError(f"there are no sound records in {', '.join(config.data)}")
        read, most = sum(totals.values()), config.max_skipped_share
        if text := skipped.judge("the data", read, totals["skipped"], most, "--max-skipped-share"):
            note(text)
        about = {"version": VERSION, "by": "yarn-bootstrap predict", "run": self._run_id, "model": config.model}
        text = json.dumps(about | {"data": config.data, **totals})
        storage.write_bytes(storage.join(self._parts, SUCCESS), text.encode(), overwrite=True)
        refuse_to_replace(config)
        self._fence()
        self.stage.publish(config.dest)
