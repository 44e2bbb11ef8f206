"""Random faults on real processes, many of them while the last is still being recovered from.

    python benchmarks/soak.py [FIRST_SEED]

Every run must end by itself, as a success whose checkpoint has seen every record at least `--epochs` times.
"""

import collections
import os
import random
import signal
import sys
import time
from typing import Any

from rig import new_user

from support.counting import COUNTING, held, saved, write_data
from support.runs import parent_of

RUNS, FAULTS, RECORDS, EPOCHS = 4, 26, 5000, 6
KINDS = ["kill"] * 6 + ["preempt"] * 2 + ["freeze", "freeze container", "kill zygote", "scale"]


def hurt(user: Any, run: Any, rng: random.Random) -> str | None:
    """What was done, or None if the chosen victim had ended already."""
    kind = rng.choice(KINDS)
    tasks = [
        task for task in run.status()["tasks"] if task["pid"] and task["state"] in ("starting", "waiting", "running")
    ]
    if not tasks:
        return None
    task = rng.choice(tasks)
    try:
        if kind == "scale":
            assert user("scale", run.name, "--workers", rng.randint(1, 4)).code == 0
        elif kind in ("kill", "freeze"):
            os.kill(task["pid"], signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        elif kind == "kill zygote":
            os.kill(parent_of(task["pid"]), signal.SIGKILL)
        else:
            os.kill(run.agent(task["role"], task["index"]), signal.SIGTERM if kind == "preempt" else signal.SIGSTOP)
    except (ProcessLookupError, FileNotFoundError, StopIteration):
        return None
    return kind


def soak(seed: int) -> collections.Counter[str]:
    rng, done = random.Random(seed), collections.Counter[str]()
    with new_user() as user:
        flags = ["--data_dir", write_data(user.folder / "data", RECORDS), f"--records={RECORDS}", f"--epochs={EPOCHS}"]
        flags += ["--checkpoint_secs=1", f"--hold={held(user.folder)}", "--batch_size=20"]
        flags += [
            f"--adapter={['queue', 'dataset', 'numpy'][seed % 3]}",
            f"--update={'sync' if seed % 4 == 3 else 'async'}",
        ]
        run = user.launch("run", COUNTING, "--ps=2", "--max-restarts=999", "--heartbeat-timeout=5", "--", *flags)
        run.training()
        while done.total() < FAULTS:
            if kind := hurt(user, run, rng):
                done[kind] += 1
            time.sleep(rng.uniform(0, 1.5))
            if rng.random() < 0.6:
                run.until("a step", lambda status, before=run.status()["examples"]: status["examples"] > before)  # noqa: B008
        (user.folder / "hold").unlink()
        status = run.result().succeeded()
        seen = saved(status["ckp_dir"])["seen"]
    print(
        f"seed {seed}: {status['restarts']} restarts, least count {seen.min()}, {seen.sum() - RECORDS * EPOCHS} repeats"
    )
    assert seen.min() >= EPOCHS, "a record was lost"
    return done


if __name__ == "__main__":
    first = int(sys.argv[1]) if sys.argv[1:] else 0
    total = sum(map(soak, range(first, first + RUNS)), collections.Counter[str]())
    print(f"{total.total()} faults with no hang, no false success and no lost record: {dict(total)}")
