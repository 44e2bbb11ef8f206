"""The zygote's program: import TensorFlow, and run the job as `__main__` in each fork."""

import atexit
import faulthandler
import gc
import os
import runpy
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from yarn_bootstrap.errors import JobError
from yarn_bootstrap.protocol import rpc
from yarn_bootstrap.protocol.config import RunInfo
from yarn_bootstrap.protocol.ipc import DUMP_SIGNAL
from yarn_bootstrap.protocol.messages import Phase
from yarn_bootstrap.task import context, failure, fork_server, gpus, hints, request_ids, tf_logging
from yarn_bootstrap.task.port_guard import PortGuard


def _preload() -> None:
    tf_logging.hush()
    rpc.bypass_proxies()
    import pyarrow.fs  # noqa: F401
    import tensorflow.compat.v1  # noqa: F401

    from yarn_bootstrap.storage import plugin

    plugin.register()
    request_ids.make_unique()


def import_tensorflow() -> None:
    gc.disable()  # the import makes little garbage, and many objects to look through
    try:
        _preload()
    except Exception:  # noqa: BLE001 (each task meets it again, and reports it)
        traceback.print_exc()
    gc.freeze()  # or the collector would walk, and so copy, all of TensorFlow in every fork
    gc.enable()


def run_job(job: str, args: list[str]) -> None:
    import numpy

    numpy.random.seed()  # or every fork would draw the same numbers
    sys.argv = [job, *args]
    try:
        if job.endswith(".py"):
            # YARN makes each file a link into a folder of its own, so its siblings may be beside the link.
            sys.path[:0] = [str(Path(job).resolve().parent), str(Path(job).absolute().parent)]
            runpy.run_path(job, run_name="__main__")
        else:
            runpy.run_module(job, run_name="__main__", alter_sys=True)
    except SystemExit as exit_:
        if exit_.code not in (None, 0):
            raise


def shut_down() -> None:
    """What the interpreter would do at its exit."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()


def _run_task(request: dict[str, Any], files: list[int]) -> NoReturn:
    line, dump, out, err = files
    os.dup2(out, 1)
    os.dup2(err, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.breakpointhook = hints.refuse_breakpoint
    faulthandler.enable(dump)
    faulthandler.register(DUMP_SIGNAL, dump)
    run_info = RunInfo.from_json(request["run_info"])
    job = run_info.config.entry_point
    place = request["role"], request["index"], request["host"]
    task = context.TaskContext(socket.socket(fileno=line), run_info, request["secret"], *place)
    task.update(incarnation=request["incarnation"])
    task.crash_file = dump
    task.open()
    context.set_current(task)
    try:
        _preload()  # a no-op, unless it failed in the zygote
        from yarn_bootstrap.task import plain

        gpus.choose(task.role, str(task), task.note)
        gpus.confirm(task.role, str(task), task.note)
        if run_info.config.plain:
            with PortGuard(task) as guard:
                run_job(job, plain.take_place(task, guard))
                shut_down()
                plain.serve_on(task)
        run_job(job, run_info.config.job_args)
        if task.state.phase == Phase.STARTING:
            raise JobError(f"{job} ended without starting a job. End it like `MyJob().start()`, or use --plain.")
        shut_down()
    except BaseException as error:  # noqa: BLE001 (it is reported)
        if run_info.on_cluster:
            traceback.print_exc()
        failure.halt(task, error)
    os._exit(0)


if __name__ == "__main__":
    import_tensorflow()
    fork_server.serve(socket.socket(fileno=int(sys.argv[1])), _run_task)
