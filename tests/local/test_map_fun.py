import json

import pyarrow as pa
import pytest

from support import records
from support.runs import JOBS

JOB = JOBS / "map_funs.py"
ALONE = ["--workers", "1", "--ps", "0"]
IDS = [2**60 + n for n in range(300)]


def row(id_):
    """As the job's JSON has it, with bytes by their repr."""
    n = id_ - IDS[0]
    return [repr(f"n{n}".encode()), id_, n / 4, list(range(n % 3 + 1))]


@pytest.fixture
def seen(tmp_path):
    for day in range(3):
        numbers = range(100 * day, 100 * day + 100)
        columns = {
            "name": [f"n{n}" for n in numbers],
            "id": [IDS[n] for n in numbers],
            "quarter": [n / 4 for n in numbers],
            "counts": [list(range(n % 3 + 1)) for n in numbers],
        }
        records.write_parquet(tmp_path / "table" / f"day={day}" / "part-0.parquet", columns)
    return lambda task: json.loads((tmp_path / f"{task}.json").read_text())


def test_the_context_and_the_feed_mean_what_they_do_in_tensorflowonspark(user, seen, tmp_path):
    flags = ["rows", "--input", "table", "--verbosity", "loud", "--data", "mine", "--epochs", "2"]
    status = user("run", JOB, "--ps", "2", "--", *flags).succeeded()

    tasks = [seen(name) for name in ("ps-0", "ps-1", "worker-0", "worker-1")]
    ports = {role: [str(t["port"]) for t in status["tasks"] if t["role"] == role] for role in ("ps", "worker")}
    for number, task in enumerate(tasks):
        assert (task["worker_num"], task["path"]) == (number, str(tmp_path / "model"))
        assert {role: [a.rpartition(":")[2] for a in hosts] for role, hosts in task["cluster_spec"].items()} == ports
    fed = [each for worker in tasks[2:] for batch in worker["batches"] for each in batch]
    assert sorted(fed) == sorted(2 * [row(id_) for id_ in IDS])
    assert status["examples"] == 600
    for worker in tasks[2:]:
        *full, last = map(len, worker["batches"])
        assert full == [7 + n % 2 for n in range(len(full))]
        assert last < 7 + len(full) % 2
        assert worker["last"] == []
        assert worker["devices"] == [
            "/job:ps/task:0",
            "/job:ps/task:1",
            "/job:ps/task:0",
        ]  # in turn, as its setter says
        paths = {"data_dir": str(tmp_path / "table"), "ckp_dir": status["ckp_dir"]}
        assert worker["args"] == {"function": "rows", "verbosity": "loud", "data": "mine"} | paths
        causes = ["idd", "rdma", "'mine'", "the same columns", "not 0", "yarn-bootstrap predict"]
        for cause, message in zip(causes, worker["refusals"], strict=True):
            assert cause in message


def test_terminate_leaves_the_other_rows_to_the_other_worker(user, seen, tmp_path):
    # Its null is in no mapped column, and so is no fault.
    unread = {"name": pa.nulls(1, "string"), "id": [5], "quarter": [0.0], "counts": [[1]]}
    records.write_parquet(tmp_path / "table" / "day=9" / "part-0.parquet", unread)
    user("run", JOB, "--ps", "0", "--", "hand_over", "--data_dir", "table").succeeded()

    first, second = seen("worker-0"), seen("worker-1")
    assert (len(first["batches"][0]["x"]), first["stopped"], first["last"]) == (10, True, {"when": [], "x": []})
    batches = first["batches"] + second["batches"]
    fed = [pair for batch in batches for pair in zip(batch["x"], batch["when"], strict=True)]
    assert sorted(fed) == [(5, 9)] + [(id_, n // 100) for n, id_ in enumerate(IDS)]


def test_swallowing_an_exception_is_no_success(user, seen):
    error = user("run", JOB, *ALONE, "--", "swallow", "--input", "table").failed()

    assert "map_fun returned before its feed was finished" in error
    told = seen("worker-0")
    assert told["columns"] == ["name", "id", "quarter", "counts", "day"]
    assert told["row"] == [*row(told["row"][1]), IDS.index(told["row"][1]) // 100]


def test_nor_is_swallowing_one_before_asking_for_the_feed(user, seen):
    error = user("run", JOB, *ALONE, "--", "swallow_early", "--input", "table").failed()

    assert "without asking for the feed" in error
