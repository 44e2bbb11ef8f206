"""A run ends with the truth, in one message."""

import re

import pytest

from support.counting import CLASSIC, COUNTING, write_data
from support.runs import alive

FOR_EVER = "--last_step=1000000"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--trouble=raises", FOR_EVER], r"worker 1 on 127.0.0.1 failed at step [\d,]+: ValueError: a bug at step ten"),
        (["--trouble=exits", FOR_EVER], "worker 1 .* exited with code 3 before its work was done"),
        (["--trouble=exits_quietly", FOR_EVER], "worker 1 .* exited with code 0 before its work was done"),
        (["--trouble=crashes", FOR_EVER], r"(?s)worker 1 .* crashed: Aborted.*classic.py\", line \d+ in worker_do"),
        (["--trouble=raises_after"], "worker 1 .*ValueError: a bug after the loop"),
        (["--trouble=fails_at_exit"], r"worker 1 .*sys.exit\(4\)"),
        (["--trouble=ps_raises", FOR_EVER], "ps 0 .*KeyError: 'the ps has a bug'"),
        (["--trouble=never_starts"], r".*ended without starting a job"),
    ],
    ids=lambda value: value[0].removeprefix("--trouble=") if isinstance(value, list) else "",
)
def test_the_jobs_own_failure_is_the_first_cause_and_is_not_retried(user, flags, cause):
    result = user("run", CLASSIC, "--", *flags)

    assert re.match(cause, result.failed())
    assert result.err.rstrip().endswith(result.json["error"]) and result.err.count("Traceback") <= 1
    assert result.json["restarts"] == 0
    assert not any(alive(task["pid"]) for task in result.json["tasks"] if task["pid"])


def test_a_wrong_flag_is_refused_before_training(user):
    result = user("run", "ymnist", "--", "--learning_rat=0.1")
    assert "no flag --learning_rat. Did you mean --learning_rate?" in result.failed(2)
    assert result.json["global_step"] is None


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (["absent.py"], 2, "there is no job file absent.py"),
        (["ymnis"], 2, "The shipped jobs are: .*ymnist"),
        (["ymnist", "--workers=0"], 2, "at least 1 worker"),
        (["ymnist", "--workers=5000"], 2, "at most 2,000 tasks"),
        (["ymnist", "--min-workers=3"], 2, "--min-workers is from 1 to"),
        (["ymnist", "--stall-timeout=nan"], 2, "not a number of seconds"),
        (["ymnist", "--epochs=2"], 2, "(?s)unrecognized arguments.*after `--`"),
        (["ymnist", "--", "--data_dir=absent"], 1, "/absent"),
        (["ymnist", "--", "--ckp_dir", ""], 2, "--ckp_dir is empty"),
        (["ymnist", "--", "--note=" + "x" * 70_000], 2, "over 64 KiB"),
    ],
)
def test_wrong_usage_starts_nothing(user, args, code, cause):
    assert re.search(cause, user("run", *args).failed(code))
    assert user("status").json == {"runs": []}


def test_a_step_that_stands_still_fails_with_every_tasks_stack(user):
    error = user("run", CLASSIC, "--stall-timeout=3", "--", "--trouble=hangs", FOR_EVER).failed()

    assert re.match(r"the tasks live, but training has stood still at step \d+ for 3 s", error)
    assert re.findall(r"^(\w+ \d) on 127.0.0.1:$", error, re.MULTILINE) == ["ps 0", "worker 0", "worker 1"]
    assert error.count("in stuck_in_the_job") == 2


@pytest.mark.slow
def test_a_long_start_or_evaluation_is_no_stall(user):
    flags = ["--data_dir", write_data(user.folder / "data"), "--epochs=1", "--busy_secs=4"]
    user("run", COUNTING, "--stall-timeout=2.5", "--", *flags).succeeded()


@pytest.mark.slow
def test_a_task_that_never_gets_an_address_is_named(user):
    error = user("run", CLASSIC, "--startup-timeout=12", "--", "--trouble=stalls_early").failed(75)
    assert re.match(r"(ps|worker) \d on 127.0.0.1 has no address 12 s after it started", error)


def test_bad_data_stops_the_job_with_its_file_and_record_unless_skipping_is_asked_for(user):
    data = write_data(user.folder / "data")
    damaged = bytearray((path := user.folder / "data/part-00001").read_bytes())
    damaged[-50] ^= 1
    path.write_bytes(damaged)
    flags = ["--data_dir", data, "--epochs=1"]

    error = user("run", COUNTING, "--", *flags).failed()
    assert re.search(r"(?s)worker \d .*data/part-00001.*checksum", error) and "Traceback" not in error

    status = user("run", COUNTING, "--", *flags, "--skip_bad_records").succeeded()
    assert (status["examples"], status["skipped_records"]) == (999, 1)


def test_too_many_skipped_records_earn_a_note_or_fail_the_run_and_its_retry(user):
    data = write_data(user.folder / "data")
    whole = (path := user.folder / "data/part-00001").read_bytes()
    path.write_bytes(whole[: len(whole) // 5] + bytes(len(whole) // 5) + whole[2 * (len(whole) // 5) :])
    flags = ["--data_dir", data, "--epochs=1", "--skip_bad_records", "--ckp_dir=model"]

    status = user("run", COUNTING, "--", *flags).succeeded()
    assert status["skipped_records"] == pytest.approx(1000 - status["examples"], abs=2) and status["examples"] < 910
    assert re.match(r"10\.\d% of the training data was skipped as bad", status["notes"][0])
    assert "and --max_skipped_share is 0.05" in user("run", COUNTING, "--", *flags, "--max_skipped_share=0.05").failed()
