"""How soon a killed worker or ps trains again on YARN, as a share of the time that submitting anew takes.

    python benchmarks/recovery.py

Needs a minicluster on this machine, selected by its env.sh. The nodes use this Python, so nothing is localised, which
makes submitting as quick as it can be. Times are taken from outside, through the run's status.
"""

import signal
import statistics
import sys
import time

from rig import new_user, spread, verdict

from support.runs import ON_NODE

ROUNDS = 3
TARGETS = {"worker": 0.2, "ps": 0.5}


def main() -> int:
    seconds: dict[str, list[float]] = {"submit": [], "worker": [], "ps": []}
    with new_user() as user:
        for _ in range(ROUNDS):
            began = time.monotonic()
            run = user.launch("submit", "ymnist", *ON_NODE, "--", "--train_steps=100000000")
            run.until("the first step", lambda status: status["examples"])
            seconds["submit"].append(time.monotonic() - began)
            run.until("a checkpoint", lambda status: status["checkpoint"])
            for restarts, (role, index) in enumerate([("worker", 1), ("ps", 0)], 1):
                began = time.monotonic()
                run.signal(role, index, signal.SIGKILL)
                run.training(restarts=restarts)
                seconds[role].append(time.monotonic() - began)
            user("stop", run.name)
            run.result()
    for name, values in seconds.items():
        print(f"{name}: {spread(values, 's')}")
    whole = statistics.median(seconds["submit"])
    met = [
        verdict(f"killed {role} / submit", statistics.median(seconds[role]) / whole, t) for role, t in TARGETS.items()
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
