"""`--plain`: scripts that start their own server."""

import re
import signal

import pytest

from support.counting import held, saved
from support.runs import JOBS, ON_NODE, until

SCRIPTS = JOBS / "plain_scripts.py"
PLACE = [f"--{name}={{{name}}}" for name in ("job_name", "task_index", "ps_hosts", "worker_hosts")]
SLOPE = "slope/.ATTRIBUTES/VARIABLE_VALUE"
EVERYWHERE = pytest.mark.parametrize(
    "how", [["run"], pytest.param(["submit", *ON_NODE], marks=pytest.mark.slow)], ids=["run", "submit"]
)


@EVERYWHERE
def test_a_script_with_a_done_queue_gets_its_place_and_hdfs(user, hdfs_dir, how):
    status = user(*how, SCRIPTS, "--plain", "--", "done_queue", *PLACE, f"--model={hdfs_dir}/model").succeeded()

    assert saved(f"{hdfs_dir}/model")["slope"] == pytest.approx(3, abs=0.01)
    assert [task["state"] for task in status["tasks"]] == ["done"] * 3 and status["restarts"] == 0


@pytest.mark.slow
def test_a_lost_task_restarts_a_mirrored_group_from_its_checkpoint(user):
    hold = held(user.folder)
    run = user.launch("run", SCRIPTS, "--plain", "--ps=0", "--", "mirrored", "--model={ckp_dir}", f"--hold={hold}")
    until("a checkpoint", lambda: list(user.folder.glob("yarn-bootstrap-runs/*/ckpt-2.index")))

    run.signal("worker", 1, signal.SIGKILL)
    run.until("the restart", lambda status: status["restarts"])
    hold.unlink()

    result = run.result()
    status = result.succeeded()
    begins = [int(step) for step in re.findall(r"begins at step (\d+) with 2 replicas", result.err)]
    assert begins[:2] == [0, 0] and begins[2] == begins[3] >= 10 and status["restarts"] == 1
    assert saved(status["ckp_dir"])[SLOPE] == pytest.approx(3, abs=0.01)


@pytest.mark.slow
def test_a_mirrored_group_trains_on_yarn(user, hdfs_dir):
    user("submit", SCRIPTS, *ON_NODE, "--plain", "--ps=0", "--", "mirrored", f"--model={hdfs_dir}").succeeded()
    assert saved(hdfs_dir)[SLOPE] == pytest.approx(3, abs=0.01)


@EVERYWHERE
def test_a_coordinator_ends_the_run_though_its_servers_never_end(user, hdfs_dir, how):
    status = user(*how, SCRIPTS, "--plain", "--chief", "--", "coordinated", f"--model={hdfs_dir}").succeeded()

    assert saved(hdfs_dir)[SLOPE] == pytest.approx(3, abs=0.01)
    assert [task["state"] for task in status["tasks"]] == ["ended", "done", "ended", "ended"]


def test_an_exit_code_fails_the_run(user):
    assert re.match(r"worker 1 .*sys.exit\(7\)", user("run", SCRIPTS, "--plain", "--", "failing").failed())
