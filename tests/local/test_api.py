"""`api.start`, `api.attach` and the Run that they give."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.counting import CLASSIC, COUNTING, held, saved, write_data
from support.runs import alive, until
from yarn_bootstrap import api
from yarn_bootstrap.errors import DataError, UsageError


@pytest.fixture(autouse=True)
def in_folder(user, monkeypatch):
    """Nothing is printed, no handler is set, and no run is left behind."""
    monkeypatch.chdir(user.folder)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    yield
    for row in user("status").json["runs"]:
        api.stop(row["id"])
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def training(run, workers):
    def holds():
        tasks = run.status()["tasks"]
        return sum(t["role"] == "worker" and t["state"] == "running" and bool(t["step"]) for t in tasks) == workers

    until(f"{workers} workers to train", holds)


@pytest.mark.slow
def test_one_process_steers_several_runs_from_threads_and_prints_nothing(user, capfd):
    args = {"data_dir": write_data(user.folder / "data"), "epochs": 4, "hold": held(user.folder), "ckp_dir": "model"}
    configs = [
        api.RunConfig(COUNTING, args, name="grows", workers=1, queue="ml"),
        api.RunConfig(COUNTING, args | {"ckp_dir": "other"}, workers=1),
        api.RunConfig(CLASSIC, ["--trouble=raises", "--last_step=1000000"]),
    ]
    with ThreadPoolExecutor(3) as pool:
        grows, stops, fails = pool.map(api.start, configs)
        assert grows.status()["state"] == "pending" and len({grows.id, stops.id, fails.id}) == 3
        seen = []
        waiting, followed = pool.submit(grows.wait, seen.append), pool.submit(list, fails.logs(follow=True))
        training(stops, 1)
        assert stops.stop()["state"] == "stopped"
        assert saved(user.folder / "other")["seen"].sum() == stops.status()["examples"] > 0
        assert api.attach("grows").scale(2)["wanted"]["worker"] == 2
        training(grows, 2)
        with pytest.raises(api.RunFailed, match=f"run {grows.id} is still using") as refused:
            api.start(configs[0]).wait()
        (user.folder / "hold").unlink()
        status = waiting.result(200)
    assert status == seen[-1] == api.attach(user.folder / "model").wait() == api.attach(grows.id).stop()
    assert set(saved(user.folder / "model")["seen"]) == {4} and refused.value.exit_code == 2
    assert "have no effect on this machine: queue" in status["notes"][0]
    for run, code, cause in [(stops, 3, "was stopped"), (fails, 1, "a bug at step ten")]:
        with pytest.raises(api.RunFailed, match=cause) as failure:
            run.wait()
        assert failure.value.exit_code == failure.value.status["exit_code"] == code
    assert followed.result() == fails.logs()
    assert [line["text"][:13] for line in fails.logs(role="worker", index=1) if "waited" in line["text"]] == [
        "worker 1 of 2"
    ]
    until("the tasks to end", lambda: not any(alive(task["pid"]) for task in status["tasks"]), 30)
    assert capfd.readouterr() == ("", "")


def test_a_run_outlives_the_process_that_started_it(user):
    program = f"from yarn_bootstrap import api; print(api.start(api.RunConfig({json.dumps(str(CLASSIC))})).id)"
    result = user.start(sys.executable, "-c", program).result()
    assert result.err == "" and api.attach(result.out.strip()).wait()["global_step"] >= 100


def test_what_is_sure_to_fail_is_refused_by_start(user):
    for config, on, error, cause in [
        (api.RunConfig("absent.py"), "local", UsageError, "no job file absent.py"),
        (api.RunConfig("ymnist", {"data_dir": "absent"}), "local", DataError, "/absent"),
        (api.RunConfig("ymnist"), "mars", UsageError, "not on 'mars'"),
    ]:
        with pytest.raises(error, match=cause):
            api.start(config, on)
    with pytest.raises(UsageError, match="no run has the id, name or checkpoint directory 'nothing'"):
        api.attach("nothing")
    assert user("status").json == {"runs": []}


@pytest.mark.parametrize(
    "flags",
    [{"queue": "ml"}, {"worker_memory": "3GiB"}, {"worker_cores": 2}, {"file_system": "hdfs://a"}, {"detach": True}],
)
def test_predict_refuses_a_setting_of_yarn_without_it(flags):
    with pytest.raises(UsageError, match=f"--{next(iter(flags)).replace('_', '-')} needs --yarn"):
        api.predict("model", "data", "scores", **flags)
