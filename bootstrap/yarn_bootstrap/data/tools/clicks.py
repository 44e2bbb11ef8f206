"""Makes up advertising clicks: an invented world of users, ads and sites, in which a model has something to learn."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from yarn_bootstrap import storage

USERS, ADS, SITES, TASTES = 2000, 200, 40, 4
DEVICES = ("synthetic-phone", "synthetic-tablet", "synthetic-desktop")
TEST_SHARE = 5  # one row in so many
GROUP_ROWS = 2048  # small, so that even a small file can be shared between workers


class World:
    """The odds of a click depend on the seed alone, so a model of one day serves on the next.

    With `drift`, that share of the ads gets a new id each day, and so is unknown to the day before.
    """

    def __init__(self, seed: int, drift: float = 0) -> None:
        self._seed, self._drift, random = seed, drift, np.random.default_rng(seed)
        self._users, self._ads = (random.integers(1 << 62, 1 << 63, count) for count in (USERS, ADS))
        self._eager, self._appealing = random.normal(0, 0.8, USERS), random.normal(0, 0.8, ADS)
        self._taste, self._flavour = (random.normal(0, 0.6, (count, TASTES)) for count in (USERS, ADS))
        self._placement = random.normal(0, 0.6, (SITES, len(DEVICES)))

    def write(self, folder: str, rows: int, day: datetime.date | None) -> None:
        """Write train.parquet, test.parquet and _SUCCESS."""
        number = day.toordinal() if day else 0
        random = np.random.default_rng([self._seed, 1, number])
        cut = rows - rows // TEST_SHARE
        phases = np.random.default_rng([self._seed, 2]).random(ADS)
        self._renewals = (number * self._drift + phases).astype(np.int64)
        for part, first, end in (("train", 0, cut), ("test", cut, rows)):
            ids = (np.arange(at, min(at + GROUP_ROWS, end)) + (number << 40) for at in range(first, end, GROUP_ROWS))
            group = self._impressions(next(ids), random)
            with (
                storage.open_output(storage.join(folder, f"{part}.parquet")) as file,
                pyarrow.parquet.ParquetWriter(file, group.schema) as writer,
            ):
                writer.write(group)
                for more in ids:
                    writer.write(self._impressions(more, random))
        storage.write_bytes(storage.join(folder, "_SUCCESS"), b"")

    def _impressions(self, ids: np.ndarray, random: np.random.Generator) -> pa.Table:
        rows = len(ids)
        user, ad = ((random.random(rows) ** 2 * count).astype(int) for count in (USERS, ADS))  # a few are most seen
        site, device, hour = (random.integers(count, size=rows) for count in (SITES, len(DEVICES), 24))
        price = random.lognormal(0, 0.5, rows).round(2).astype(np.float32)
        odds = self._eager[user] + self._appealing[ad] + (self._taste[user] * self._flavour[ad]).sum(axis=1)
        odds += self._placement[site, device] + 0.4 * np.sin(hour * np.pi / 12) - np.log1p(price) - 0.8
        columns = {
            "impression_id": ids,
            "user_id": self._users[user],
            "ad_id": (self._ads - self._renewals)[ad],
            "site": [f"site-{number}.example" for number in site],
            "device": np.array(DEVICES)[device],
            "hour": hour,
            "price": price,
            "clicked": (random.logistic(size=rows) < odds).astype(np.int64),
        }
        return pa.table(columns, metadata={"origin": "synthetic, from yarn-bootstrap data clicks"})
