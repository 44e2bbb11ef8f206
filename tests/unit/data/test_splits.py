import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.records import (
    CODECS,
    example,
    framed,
    open_reader,
    read_lists,
    write,
    write_csv,
    write_ids,
    write_orc,
    write_parquet,
    write_tfrecords,
)
from support.splitting import DECOY, ID, search_for_boundaries
from yarn_bootstrap.data import splits
from yarn_bootstrap.data.blocks import ReadOptions
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.splits import Plan, make_plan
from yarn_bootstrap.data.tables.directory import find_parts
from yarn_bootstrap.errors import DataError


def ids_of(reader, split, start=0):
    return [i for chunk in reader.read(split, start) for i in chunk.columns["id"].tolist()]


FORMS = ["plain", "nested", "compressed", "parquet", "orc", "csv", "quoted csv", "hive"]


def write_any(rng, form, path, ids):
    pads = [rng.randbytes(rng.randrange(60)).hex() for _ in ids]
    if form == "parquet":
        write_parquet(path, {"id": ids, "pad": pads}, row_group_size=rng.randrange(100, 900))
    elif form == "orc":
        write_orc(path, {"id": ids, "pad": pads}, stripe_size=4096, batch_size=200)
    elif form == "csv":
        write_csv(
            path, [("id", "pad"), *((i, f"p{pad}") for i, pad in zip(ids, pads, strict=True))], rng.choice(CODECS)
        )
    elif form == "quoted csv":
        write(path, "id,pad\r\n" + "".join(f'{i},"{pad}""\n-1,decoy\n"\r\n' for i, pad in zip(ids, pads, strict=True)))
    elif form == "hive":
        write_csv(path, ((i, f'"{pad}') for i, pad in zip(ids, pads, strict=True)), delimiter="\x01")
    elif form == "nested":
        write_tfrecords(path, [{"id": i, "pad": DECOY * rng.choice([0, 0, 0, 1, 2, 70])} for i in ids])
    else:
        write_ids(path, ids, None if form == "plain" else rng.choice(CODECS), rng.randrange(200))


@pytest.mark.parametrize("mode", ["walked", "searched", "unopened"])
@pytest.mark.parametrize("seed", range(4))
def test_splits_hold_each_record_once_and_resume_anywhere(tmp_path, monkeypatch, seed, mode):
    rng, total = random.Random(seed), 0
    if mode != "walked":
        search_for_boundaries(monkeypatch)
    if mode == "unopened":
        monkeypatch.setattr(splits, "MAX_OPENED_FILES", 0)
    for index, form in enumerate(rng.sample(FORMS, len(FORMS))):
        count = rng.choice([1, 40, 900, 1500])
        write_any(rng, form, tmp_path / f"part-{index}", list(range(total, total + count)))
        total += count
    reader = open_reader(tmp_path, ID, options=ReadOptions(column_names=("id", "pad")))
    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(lambda split: ids_of(reader, split), range(len(reader.plan.splits))))
    assert [i for share in shares for i in share] == list(range(total))
    for split in rng.sample(range(len(shares)), 4):
        start = rng.randint(0, len(shares[split]))
        assert ids_of(reader, split, start) == shares[split][start:]
        assert [start, *(chunk.end for chunk in reader.read(split, start))][-1] == len(shares[split])


@pytest.mark.parametrize("searched", [False, True])
def test_a_payload_of_tfrecords_longer_than_a_split_misleads_nothing(tmp_path, monkeypatch, searched):
    if searched:
        search_for_boundaries(monkeypatch)
    path = write_tfrecords(tmp_path / "a", [{"id": i, "pad": DECOY * (3000 if i % 5 == 0 else 30)} for i in range(40)])
    assert len(open_reader(path).plan.splits) > 7
    assert read_lists(path, ID) == {"id": list(range(40))}


@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_search_that_is_misled_stops_the_job(tmp_path, monkeypatch, skip_bad):
    search_for_boundaries(monkeypatch)
    path = write_tfrecords(tmp_path / "a", [*[{"id": 1}] * 100, {"id": 0, "pad": DECOY * 1000}, {"id": 1}])
    with pytest.raises(DataError, match=r"record 101 \(byte [\d,]+\) holds TFRecords itself"):
        ids_of(open_reader(path, ID, skip_bad=skip_bad), 0)


@pytest.mark.parametrize("seed", range(12))
def test_damage_near_a_searched_boundary_is_never_passed_over(tmp_path, monkeypatch, seed):
    search_for_boundaries(monkeypatch)
    records = [framed([example(id=i, pad=b"x" * 100)]) for i in range(500)]
    victim = random.Random(seed).randrange(1, 500)
    records[victim] = b"\xff" + records[victim][1:]
    path = write(tmp_path / "a", b"".join(records))
    with pytest.raises(DataError, match=f"byte {sum(map(len, records[:victim])):,}"):
        read_lists(path, ID)
    assert read_lists(path, ID, skip_bad=True)["id"] == [i for i in range(500) if i != victim]


@pytest.mark.parametrize("form", ["tfrecord", "parquet", "orc", "csv"])
def test_one_file_has_work_for_many_workers(tmp_path, form):
    columns = {"id": range(4000), "pad": [random.Random(i).randbytes(50) for i in range(4000)]}
    if form == "tfrecord":
        write_ids(tmp_path / "a", columns["id"], padding=50)
    elif form == "parquet":
        write_parquet(tmp_path / "a", columns, row_group_size=500)
    elif form == "csv":
        write_csv(tmp_path / "a", [("id", "pad"), *((i, "x" * 50) for i in range(4000))])
    else:
        write_orc(tmp_path / "a", columns, stripe_size=4096, batch_size=500)
    reader = open_reader(tmp_path)
    shares = [ids_of(reader, split) for split in range(len(reader.plan.splits))]
    assert len(shares) >= 8
    assert all(shares)
    assert [i for share in shares for i in share] == list(range(4000))


def test_the_plan_is_a_stable_stored_format(tmp_path):
    write_ids(tmp_path / "k=v/a", [1] * 400, padding=100)  # records of 144 bytes
    plan = make_plan(find_parts(str(tmp_path)).train)
    assert plan.splits == ((0, 0, 16416, 0), (0, 16416, 32832, 114), (0, 32832, 49248, 228), (0, 49248, 57600, 342))
    assert Plan.from_bytes(plan.to_bytes()) == plan
    assert make_plan([DataFile("hdfs://nn/a", 100)]).fingerprint == "6ec3798d7c161d60fdcd6b205c16bbe2"
    assert len({make_plan([DataFile(*file)]).fingerprint for file in [("a", 1), ("a", 2), ("b", 1)]}) == 3
    with pytest.raises(DataError, match="stored list of splits"):
        Plan.from_bytes(plan.to_bytes()[:-5])


def test_a_huge_data_set_is_planned_without_opening_it():
    files = [DataFile(f"/absent/{n}{'.gz' if n % 2 else ''}", 256 << 20) for n in range(2000)]
    assert len(make_plan(files).splits) == 1000 * 4 + 1000


def test_files_that_change_after_the_listing(tmp_path):
    reader = open_reader(write_ids(tmp_path / "a", range(10)), skip_bad=True)
    write_ids(tmp_path / "a", range(20))
    assert ids_of(reader, 0) == list(range(10))
    write_ids(tmp_path / "a", range(5))
    with pytest.raises(DataError, match="became shorter"):
        ids_of(reader, 0)
    (tmp_path / "a").unlink()
    with pytest.raises(DataError, match="was removed"):
        ids_of(reader, 0)
