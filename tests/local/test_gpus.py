"""The choice of GPUs."""

import os
import subprocess
import sys
import uuid

CHOOSE = """
import os, sys
from yarn_bootstrap.task import gpus
notes = []
gpus.choose(sys.argv[1], "it", notes.append)
print(os.environ.get(gpus.VISIBLE), *notes, sep="|", flush=True)
sys.stdin.read()
"""


def choices(roles, devices, wanted):
    """Each task is a process that lives on while the next chooses."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(devices), "YARN_BOOTSTRAP_GPUS": str(wanted)}
    tasks, said = [], []
    for role in roles:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        tasks.append(subprocess.Popen([sys.executable, "-c", CHOOSE, role], env=env, text=True, **pipes))
        said.append(tasks[-1].stdout.readline().strip().split("|"))
    for task in tasks:
        task.communicate(timeout=30)
    return said


def test_each_worker_gets_its_own_gpu_and_the_ps_none():
    a, b = (uuid.uuid4().hex for _ in "ab")
    assert choices(["ps", "worker", "evaluator", "worker"], [a, b], 1) == [[""], [a], [""], [b]]
    ps, first, (device, note) = choices(["ps", "worker", "worker"], [a], 1)
    assert (ps, first, device) == ([""], [a], a) and "shares GPUs with other workers" in note
    assert choices(["ps", "worker"], [a, b], 0) == [[""], [f"{a},{b}"]]
    assert "finds none" in choices(["worker"], [], 1)[0][1]
