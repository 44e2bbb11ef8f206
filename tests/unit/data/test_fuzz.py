"""Damaged files give DataError or true records, never another exception, a false record or a silent loss."""

import random
from pathlib import Path

import pytest

from support.records import (
    CODECS,
    compress,
    example,
    framed,
    hadoop_blocks,
    open_reader,
    write,
    write_orc,
    write_parquet,
)
from yarn_bootstrap.data import splits
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.formats import tfrecord
from yarn_bootstrap.errors import DataError

FEATURES = {"id": Feature("int64"), "pad": Feature("bytes")}
ROUNDS = [pytest.param(range(30), id="quick"), pytest.param(range(30, 1500), id="long", marks=pytest.mark.slow)]


def damage(rng, data):
    """Never at a place where the result would be a shorter file that is valid: the last byte is kept, or cut alone."""
    body = bytearray(data[:-1])
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(min(len(body), rng.choice([16, len(body)])))
        size = rng.choice([1, 1, 4, 13])
        body[at : at + size] = rng.choice(
            [rng.randbytes(size), bytes(size), b"\xff" * size, b"", rng.randbytes(size + 3)]
        )
    return rng.choice([bytes(body) + data[-1:]] * 5 + [data[:-1], data + rng.randbytes(5)])


def read(path, features, skip_bad):
    reader = open_reader(path, features, skip_bad=skip_bad)
    chunks = [chunk for split in range(len(reader.plan.splits)) for chunk in reader.read(split)]
    rows = [row for chunk in chunks for row in zip(*chunk.columns.values(), strict=True)]
    return rows, sum(chunk.skipped for chunk in chunks)


def outcome(path, features, skip_bad):
    try:
        return read(path, features, skip_bad)
    except DataError as error:
        assert path in str(error)
        return None


@pytest.mark.parametrize("seeds", ROUNDS)
@pytest.mark.parametrize("codec", [*CODECS, "searched"])
def test_damaged_tfrecords(tmp_path, monkeypatch, codec, seeds):
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 700)
    if codec == "searched":
        monkeypatch.setattr(splits, "MAX_WALKED_BYTES", 0)
        monkeypatch.setattr(splits, "MIN_SEARCHED_SPLIT_BYTES", 1)
        monkeypatch.setattr(tfrecord, "LOOK_AHEAD_BYTES", 400)
    # Without the tail, damage to a header and the loss of just the 4 checksum bytes would make these true records.
    decoys, noticed = framed([example(id=-1, pad=b"")] * 3) + b"a tail of some length", 0
    for seed in seeds:
        rng = random.Random(seed)
        rows = [
            (i, rng.choice([rng.randbytes(rng.randrange(90)), bytes(50), decoys])) for i in range(rng.randint(3, 40))
        ]
        data = framed(example(id=i, pad=pad) for i, pad in rows)
        if codec in ("snappy", "lz4"):
            data = hadoop_blocks(data, codec, rng.randint(50, 2000), rng.randint(30, 900))
        elif codec != "searched":
            data = compress(data, codec)
        assert read(write(tmp_path / "a.tfrecord", data), FEATURES, False) == (rows, 0), seed
        path = write(tmp_path / "a.tfrecord", damage(rng, data))
        strict, lenient = outcome(path, FEATURES, False), outcome(path, FEATURES, True)
        assert strict in (None, (rows, 0)), seed
        noticed += strict is None
        if lenient:
            kept, skipped = lenient
            assert kept == [row for row in rows if row in kept], seed
            assert bool(skipped) == (strict is None), seed
    assert noticed > len(seeds) * 0.8


@pytest.mark.parametrize("seeds", ROUNDS)
@pytest.mark.parametrize("form", ["payloads", "csv", "hive", "parquet", "orc"])
def test_damage_that_no_checksum_shows_gives_no_other_error(tmp_path, form, seeds):
    columns = {"id": range(30), "pad": ["a,b", "", "é"] * 10, "list": [[1.5, 2.5]] * 30}
    if form in ("parquet", "orc"):
        data = Path({"parquet": write_parquet, "orc": write_orc}[form](tmp_path / "a", columns)).read_bytes()
    else:
        text = b"id;pad;x\n" + b'1;"a;b";2,5\n' * 20 if form == "csv" else b"1\x01a\x012\x023\n\\N\x01b\x014\n" * 9
        data = example(id=1, pad="abc", list=[1.5, 2.5]) if form == "payloads" else text
    outcomes = set()
    for seed in seeds:
        damaged = damage(random.Random(seed), data * (1 + (form == "payloads")))
        path = write(tmp_path / "a", framed([data, damaged]) if form == "payloads" else damaged)
        outcomes |= {outcome(path, None, skip_bad) is None for skip_bad in (False, True)}
    assert outcomes == {False, True}
