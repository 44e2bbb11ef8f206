"""What a killed process leaves is removed by the next, and nothing else is."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from yarn_bootstrap import scratch, storage
from yarn_bootstrap.protocol.status import blank
from yarn_bootstrap.rundir import record
from yarn_bootstrap.storage import staging


def killed_in(code):
    done = subprocess.run(
        [sys.executable, "-c", f"import os, pathlib\n{code}\n    os.kill(os.getpid(), 9)"], timeout=60
    )
    assert done.returncode == -signal.SIGKILL


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_temporary_folders(tmp_path):
    (tmp_path / "yarn-bootstrap-of-the-user").mkdir()
    with scratch.folder(tmp_path) as live:
        killed_in(f"from yarn_bootstrap import scratch\nwith scratch.folder(pathlib.Path('{tmp_path}')):")
        assert len(names(tmp_path)) == 3
        with scratch.folder(tmp_path) as new:
            assert names(tmp_path) == sorted([live.name, new.name, "yarn-bootstrap-of-the-user"])
    assert names(tmp_path) == ["yarn-bootstrap-of-the-user"]


@contextlib.contextmanager
def interrupted_at(count, file):
    """Ctrl-C arrives before that many of the file's lines have run. Yields a list that then holds the line."""
    lines, reached = itertools.count(), []

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == file and next(lines) == count:
            reached.append(frame.f_lineno)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield reached
    finally:
        sys.settrace(None)


def test_an_interrupt_at_any_line_leaves_no_file_for_good(tmp_path):
    for count in itertools.count():
        (parent := tmp_path / str(count)).mkdir()
        was_used = False
        with interrupted_at(count, scratch.__file__) as reached, scratch.folder(parent) as made:
            was_used = True
            for name in "abc":
                storage.write_bytes(f"{made}/{name}/rows", b"rows")
        assert was_used or names(parent) == [], reached
        with scratch.folder(parent):
            assert list(parent.rglob("rows")) == [], reached
        if not reached:
            break
    assert count > 5 and names(parent) == []


def test_a_removal_that_is_killed_halfway_is_finished_by_the_next(tmp_path):
    killed = f"""
import os, pathlib, sys
from yarn_bootstrap import scratch
with scratch.folder(pathlib.Path("{tmp_path}")) as made:
    for number in range(200):
        (made / str(number)).touch()
    sys.addaudithook(lambda event, _: event == "os.remove" and len(os.listdir(made)) == 2 and os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", killed], timeout=60).returncode == -signal.SIGKILL
    with scratch.folder(tmp_path) as new:
        assert names(tmp_path) == [new.name]


def test_a_stage_goes_and_the_result_that_it_had_moved_aside_comes_back(tmp_path):
    storage.write_bytes(f"{tmp_path}/result/rows", b"earlier")
    storage.write_bytes(f"{tmp_path}/.unfinished-of-an-earlier-release/rows", b"the only copy")
    with staging.staging(str(tmp_path)) as live:
        killed_in(
            "from yarn_bootstrap.storage import staging\n"
            f"with staging.staging('{tmp_path}', '{tmp_path}/result') as stage:\n"
            f"    os.rename('{tmp_path}/result', stage.uri + '/old')"
        )
        assert "result" not in names(tmp_path)
        staging.sweep(str(tmp_path))
        assert names(tmp_path) == sorted([storage.name(live.uri), ".unfinished-of-an-earlier-release", "result"])
    assert (tmp_path / "result/rows").read_bytes() == b"earlier"


@pytest.mark.parametrize(("days", "stays"), [(1, True), (8, False)])
def test_a_stage_of_another_machine_gets_a_week(tmp_path, days, stays):
    owner = tmp_path / ".unfinished-1/owner.json"
    storage.write_bytes(str(owner), json.dumps({"machine": "elsewhere", "process": "1 1", "dest": ""}).encode())
    os.utime(owner, (0, time.time() - days * 24 * 3600))
    staging.sweep(str(tmp_path))
    assert owner.exists() == stays


@pytest.mark.parametrize(
    ("run_id", "state", "age", "stays"),
    [
        ("application_1_1", "running", 300, True),
        ("application_1_1", "running", 3600, False),
        ("application_1_1", "failed", 0, False),
        ("local_1", "running", 0, False),
    ],
)
def test_a_stage_of_a_run_goes_once_the_run_is_over_for_good(tmp_path, run_id, state, age, stays):
    gone = {"address": f"unix:{tmp_path}/nobody", "host": os.uname().nodename}
    record.write(uri := f"{tmp_path}/1.json", blank(run_id, state=state, updated=time.time() - age, supervisor=gone))
    (stage := staging.Stage(str(tmp_path), run_id)).open(record=uri)
    staging.sweep(str(tmp_path), record.is_over)
    assert bool(storage.stat(stage.uri)) == stays


def test_a_run_clears_the_half_written_files_of_its_checkpoint_directory(tmp_path):
    for name in (f".{'0' * 32}.tmp", f"_runs/.{'1' * 32}.tmp", ".mine.tmp"):
        storage.write_bytes(f"{tmp_path}/{name}", b"")
    record.RecordWriter(str(tmp_path), blank("run"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".mine.tmp", "000001.json", "_runs"]
