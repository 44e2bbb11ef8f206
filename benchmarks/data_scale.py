"""How time and memory grow with the data, and how soon training starts on many small files, all on HDFS.

    python benchmarks/data_scale.py hdfs:///tmp [ROUNDS]

Runs Ymnist on this machine, for one epoch. Memory is a worker's peak; time is the whole command's.
"""

import contextlib
import re
import statistics
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rig import new_user, spread, verdict

from support import records
from yarn_bootstrap import storage

SMALL, FILES = 60_000, 10_000


def block(count: int) -> bytes:
    images, labels = records.digits(count)
    pairs = zip(images, labels, strict=True)
    return records.framed(records.example(image_raw=image.tobytes(), label=int(label)) for image, label in pairs)


def write(folder: str, files: int, data: bytes) -> str:
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda n: storage.write_bytes(f"{folder}/part-{n:05}", data), range(files)))
    return folder


def whole_run(user: Any, data: str) -> dict[str, float]:
    began, peak = time.monotonic(), 0.0
    run = user.launch("run", "ymnist", "--", f"--data_dir={data}", "--epochs=1")
    pid = next(task["pid"] for task in run.training()["tasks"] if (task["role"], task["index"]) == ("worker", 1))
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has ended
        while found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peak = int(found[1]) / 1024
            time.sleep(0.05)
    status = run.result().succeeded()
    return {"seconds": time.monotonic() - began, "training": status["training_seconds"], "MiB": peak}


def first_step(user: Any, data: str) -> dict[str, float]:
    began = time.monotonic()
    run = user.launch("run", "ymnist", "--", f"--data_dir={data}", "--train_steps=100000000")
    run.until("the first step", lambda status: status["examples"])
    seconds = time.monotonic() - began
    run.process.terminate()
    run.result()
    return {"seconds": seconds}


def compare(user: Any, measure: Any, folders: dict[str, str], count: int) -> dict[str, float]:
    """The second folder's medians over the first's."""
    rounds = [{name: measure(user, folder) for name, folder in folders.items()} for _ in range(count)]
    ratios = {}
    for unit in next(iter(rounds[0].values())):
        values = {name: [each[name][unit] for each in rounds] for name in folders}
        print("; ".join(f"{name}: {spread(found, unit)}" for name, found in values.items()))
        first, second = map(statistics.median, values.values())
        ratios[unit] = second / first
    return ratios


def main(parent: str, rounds: str = "3") -> int:
    root = storage.join(storage.qualify(parent, on_cluster=True), f"data-scale-{uuid.uuid4().hex}")
    storage.makedirs(root)
    try:
        with new_user() as user:
            part = block(SMALL // 4)
            sizes = {f"{n * SMALL // 4:,} records": write(f"{root}/size-{n}", n, part) for n in (4, 40)}
            growth = compare(user, whole_run, sizes, int(rounds))
            counts = {f"{n:,} files": write(f"{root}/files-{n}", n, block(10)) for n in (10, FILES)}
            start = compare(user, first_step, counts, int(rounds))
    finally:
        storage.remove(root, recursive=True)
    met = [
        verdict("ten times the data, whole time", growth["seconds"], 12),
        verdict("ten times the data, training time", growth["training"], 12),
        verdict("ten times the data, peak memory", growth["MiB"], 1.2),
        verdict("time to the first step, many files / few", start["seconds"], 2),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:3]) if sys.argv[1:] else __doc__)
