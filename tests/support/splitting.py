"""Makes a test's small files be cut as large ones are."""

from support.records import (
    example,
    framed,
)
from yarn_bootstrap.data import splits
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.formats import tfrecord

ID = {"id": Feature("int64")}
DECOY = framed([example(id=-1, pad=b"y" * 40)])


def search_for_boundaries(monkeypatch, look_ahead=8_000):
    """Treat small files as large ones are treated."""
    monkeypatch.setattr(splits, "MAX_WALKED_BYTES", 0)
    monkeypatch.setattr(splits, "MIN_SEARCHED_SPLIT_BYTES", 1)
    monkeypatch.setattr(tfrecord, "LOOK_AHEAD_BYTES", look_ahead)
