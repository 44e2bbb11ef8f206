"""Runs the tasks of a baseline, each in a fork of one process that has imported TensorFlow."""

import contextlib
import importlib
import json
import multiprocessing
import os
import socket
from typing import Any

DEADLINE_SECONDS = 600
CORES = len(os.sched_getaffinity(0))
SHARE = max(1, CORES // 2)  # of each worker

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["yarn_bootstrap.task.tf_logging", "tensorflow"])


def free_addresses(counts: dict[str, int]) -> dict[str, list[str]]:
    with contextlib.ExitStack() as stack:
        held = {
            role: [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(n)]
            for role, n in counts.items()
        }
        return {role: [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets] for role, sockets in held.items()}


def run(function: str, counts: dict[str, int], threads: int, **args: Any) -> list[Any]:
    """Call `module.function` in every task, with TF_CONFIG set. Returns what the chief, or else the workers, return.

    `threads` is the size of each task's pool for the work within an op.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    cluster, results = free_addresses(counts), _forks.Queue()
    tasks = [
        _forks.Process(target=_task, args=(function, cluster, role, index, threads, args, results), daemon=True)
        for role, count in counts.items()
        for index in range(count)
    ]
    try:
        for task in tasks:
            task.start()
        found = []
        for _ in range(counts.get("chief") or counts["worker"]):
            if isinstance(result := results.get(timeout=DEADLINE_SECONDS), Exception):
                raise result
            found.append(result)
        return found
    finally:
        for task in tasks:
            task.kill()
            task.join()


def _task(function: str, cluster: Any, role: str, index: int, threads: int, args: dict[str, Any], results: Any) -> None:
    import signal
    import traceback

    from yarn_bootstrap.task import request_ids, tf_logging

    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
    tf_logging.hush()
    request_ids.make_unique()  # or a fault in TensorFlow would end some of the baselines' runs
    module, _, name = function.partition(".")
    try:
        results.put(getattr(importlib.import_module(module), name)(**args))
    except Exception:  # noqa: BLE001 (it is raised in the parent)
        results.put(RuntimeError(f"{role} {index} of {function} failed:\n{traceback.format_exc()}"))
    signal.pause()  # its peers may still need it
