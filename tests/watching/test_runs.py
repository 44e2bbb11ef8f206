"""logs, the page and TensorBoard, of real runs."""

import contextlib
import html
import json
import re
import socket
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.counting import held, saved
from support.events import scalars
from support.runs import COMMAND, JOBS, ON_NODE, parent_of, until
from support.web import browser, get
from support.yarn import finished
from yarn_bootstrap import api, storage
from yarn_bootstrap.client import registry

TALKING, MARKUP = JOBS / "talking.py", "</pre><script>document.title='owned'</script><img src=x>"


def charted(board, run, tag):
    base, _, query = board.partition("?")
    if tag not in json.loads(get(f"{base}data/plugin/scalars/tags?{query}")).get(run, {}):
        return []
    return [step for _, step, _ in json.loads(get(f"{base}data/plugin/scalars/scalars?run={run}&tag={tag}&{query}"))]


def test_a_local_run_from_python_is_watched_and_times_out(user, monkeypatch):
    monkeypatch.chdir(user.folder)
    how = {"name": "talk", "tensorboard": True, "set_env": {"HOLD": held(user.folder)}, "timeout": 200}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(api.run, TALKING, {"train_steps": 10**6}, **how)
        until("the run", registry.entries)
        try:
            following = user.start(*COMMAND, "logs", "talk", "--follow", "--role=worker", "--index=1")
            status = until("its links", lambda: (s := api.status("talk"))["tensorboard"] and s["gauges"] and s)
            page = get(status["page"])
            assert html.escape(MARKUP) in page and MARKUP not in page and page.count("<polyline") >= 2
            with pytest.raises(urllib.error.HTTPError, match="403"):
                get(status["page"], Host="rebound.example")
            until("TensorBoard's charts", lambda: charted(status["tensorboard"], "summaries/worker-1", "own_steps"))
            until("ours", lambda: charted(status["tensorboard"], "run-000001", "loss"))
            first = status["tasks"][2]["pid"]
            user.start("kill", "-9", first).result()
            until("its return", lambda: [r["seconds"] for r in api.status("talk")["restart_log"] if r["seconds"]])
        finally:
            result = user("wait", "talk", "--timeout=0.1")
        with pytest.raises(api.RunFailed, match="was stopped"):
            running.result()

    status = result.json
    assert result.code == 3 and saved(status["ckp_dir"])["global_step"] == status["global_step"]
    pids = (first, status["tasks"][2]["pid"])
    said = [line for line in following.result().out.splitlines() if " says " in line]
    assert said == [f"[worker 1] pid {pid} says {MARKUP}" for pid in pids]
    master = [line["text"] for line in api.logs("talk", role="master")]
    assert "killed by SIGKILL" in master[0] and master[1:] == [*status["notes"], "the run has stopped"]
    assert "--timeout" in status["notes"][0] and all(200 < task["memory_mib"] < 2000 for task in status["tasks"])
    page = Path(status["page"]).read_text()
    assert "<script" not in page and "killed by SIGKILL" in page and str(user.folder / "hold") not in page


@pytest.mark.slow
def test_the_page_and_tensorboard_through_the_proxy_in_chromium(user, hadoop, hdfs_dir, tmp_path):
    hold, flags = held(user.folder), [f"--ckp_dir={hdfs_dir}/model", "--train_steps=1000000", "--fail"]
    run = user.launch(
        "submit", TALKING, *ON_NODE, "--tensorboard", "--evaluator", f"--set-env=HOLD={hold}", "--", *flags
    )
    run.training()
    status = run.until("its links", lambda status: status["tensorboard"] and "test_accuracy" in status["gauges"])
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(status["page"].replace(f"user.name={hadoop.user}", "user.name=another"))

    with browser() as (tab, asked):
        tab.goto(status["page"].replace("pages/page/", "overview"))
        tab.get_by_text("Service Pages").click()
        tab.get_by_role("link", name="Run", exact=True).click()
        tab.locator("#log-worker-1 summary").click()
        asked.clear()
        lost = run.task("worker", 1)
        user.start("kill", "-9", parent_of(parent_of(lost["pid"]))).result()  # its agent, and with that its container
        tab.locator("#timeline").get_by_text("It cost").wait_for()
        assert tab.locator("#log-worker-1 pre").inner_text().count(f"says {MARKUP}") == 2
        assert tab.title() == f"{run.name}: running" and not tab.locator("img").count()
        legends = " ".join(tab.locator("figcaption span").all_inner_texts())
        assert all(name in legends for name in ("loss", "train_accuracy", "test_accuracy", "examples a second"))
        assert re.search(r"worker 0\s+running\s+localhost\s+[\d,]+\s+[\d,]+ MiB", tab.locator("#tasks").inner_text())
        assert set(asked) == {tab.url}
        tab.screenshot(path=tmp_path / "page.png")

        with tab.expect_response(lambda reply: "tag=examples" in reply.url) as reply:
            tab.get_by_role("link", name="TensorBoard").click()
        assert reply.value.json()[-1][2] > 0
        steps = until("its own summaries", lambda: charted(status["tensorboard"], "summaries/worker-0", "own_steps"))
        until("newer ones", lambda: charted(status["tensorboard"], "summaries/worker-0", "own_steps")[-1] > steps[-1])
        tab.screenshot(path=tmp_path / "tensorboard.png")
        assert not [url for url in asked if not url.startswith(("http://localhost:", "blob:", "data:"))]
        assert scalars(f"{hdfs_dir}/model/worker-1")["own_steps"].count(1) == 2  # the killed task's are there

        hold.unlink()
        assert MARKUP in run.result().failed()
        (tmp_path / "last.html").write_bytes(storage.read_bytes(run.result().json["page"]))
        tab.goto((tmp_path / "last.html").as_uri())
        assert f"ValueError: {MARKUP}" in tab.locator("#failure").inner_text() and tab.title().endswith("failed")

    lines = user("logs", run.name, "--role=worker", "--index=1").json["lines"]
    assert len({line["container"] for line in lines if " says " in line["text"]}) == 2

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # it is taken either way
            stack.enter_context(socket.create_server(("127.0.0.1", 6006)))
        boards = [user.start(*COMMAND, "tensorboard", run.name, "--json") for _ in "ab"]
        urls = {json.loads(until("its address", lambda each=each: each.out))["url"] for each in boards}
        assert len(urls) == 2 and all(until("a chart", lambda u=u: charted(u, "run-000001", "loss")) for u in urls)
        boards[0].process.terminate()
        assert boards[0].result().code == 0 and "oneDNN" not in boards[0].err


@pytest.mark.slow
def test_yarn_has_the_log_of_a_run_that_never_had_a_supervisor(user, hadoop):
    result = user("submit", "no_such_module", *ON_NODE)
    assert "no job or module named no_such_module" in result.failed(result.code)
    finished(hadoop, result.json["id"])
    lines = until("aggregation", lambda: user("logs", result.json["id"], "--role=master").json.get("lines"))
    assert any("no job or module named no_such_module" in line["text"] for line in lines)
