"""Settings from a file and from Python."""

import pickle

import pytest
import skein

from yarn_bootstrap import api
from yarn_bootstrap.cli import main
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.protocol.status import blank

SETTINGS = """
job = "train.py"
workers = 4
worker_memory = "3GiB"
evaluator = true
code = ["lib"]
set-env = { GREETING = "grüß dich" }

[args]
where = ["day>=2026-01-01", "country=de"]
require_success = true
epochs = 2
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_gives_defaults_and_flags_win(tmp_path, encoding, newline):
    (tmp_path / "job.toml").write_text(SETTINGS, encoding, newline=newline)
    argv = ["submit", "--workers=3", f"--config={tmp_path}/job.toml", "--code=more", "--", "--epochs=5"]
    config = main.parse(argv).settings
    assert (config.job, config.workers, config.evaluator) == (f"{tmp_path}/train.py", 3, True)
    assert (config.worker_memory, config.code) == (3072, (f"{tmp_path}/lib", "more"))
    assert config.variables == {"GREETING": "grüß dich"}
    assert config.args == ("--where=day>=2026-01-01,country=de", "--require_success", "--epochs=2", "--epochs=5")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("wrokers = 2", "has no setting wrokers. Did you mean workers"),
        ("batch_size = 2", "go under `args`"),
        ("workers = 'two'", "'two' is not a whole number"),
        ("workers = [1, 2]", "takes one value"),
        ("evaluator = 'no'", "true or false"),
        ("args = '--epochs 2'", "`args` is a list"),
        ("workers = 1\nworkers = 2", "is not TOML.*Cannot overwrite"),
        ("workers: 2", "is not TOML"),
        ("#" * 2**20 + "\n", "over 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(UsageError, match=f"job.toml.*{cause}"):
        main.parse(["run", "ymnist", f"--config={tmp_path}/job.toml"])


def test_the_spec_carries_placement_and_keeps_values_out_of_yarns_hands(user, hadoop, hdfs_dir, monkeypatch):
    monkeypatch.setenv("SECRET", secret := "$(touch owned) 'a' \"b\"")
    (user.folder / "word list.txt").write_text("a")
    placement = {"node_label": "cpu", "worker_node_label": "gpu", "gpus": 2, "tag": ["a,b"], "set_env": ["SECRET"]}
    placement |= {"file": [f"{user.folder}/word list.txt#words"], "file_system": "hdfs://third/x"}
    args = {"side": "hdfs://other:8020/words", "model": f"{hdfs_dir}/model"}

    spec = skein.ApplicationSpec.from_dict(api.submit("ymnist", args, env="/bin/echo", dry_run=True, **placement))

    assert {name: (each.node_label, each.resources.gpus) for name, each in spec.services.items() if each.instances} == {
        "ps": ("cpu", 0),
        "worker": ("gpu", 2),
    }
    assert (spec.tags, spec.file_systems) == ({"a", "b", "yarn-bootstrap"}, ["hdfs://other:8020", "hdfs://third"])
    assert spec.acls == skein.ACLs(enable=True) and "words" in spec.services["ps"].files
    assert "SECRET" not in spec.master.env and not spec.services["worker"].env
    script = spec.services["worker"].script.rpartition("exec")[0] + 'echo "$SECRET"'
    assert user.start("bash", "-c", script, env={"SECRET": ""}).result().out == secret + "\n"
    assert spec.master.script.count("touch owned") == 1 and not (user.folder / "owned").exists()

    shared = api.submit("ymnist", env="/bin/echo", dry_run=True, allow_view="ann,@team", allow_modify="bob")["acls"]
    assert skein.ACLs.from_dict(shared) == skein.ACLs(True, ["ann"], ["team"], ["bob"], [], ["ann"])
    with pytest.raises(UsageError, match=r"the name 'word list\.txt' has more than letters"):
        api.submit("ymnist", env="/bin/echo", dry_run=True, file=user.folder / "word list.txt")


def test_a_failure_can_travel_between_a_schedulers_processes():
    error = pickle.loads(pickle.dumps(api.RunFailed(blank("a", error="the cause", exit_code=75))))
    assert (str(error), error.exit_code, error.status["id"]) == ("the cause", 75, "a")
