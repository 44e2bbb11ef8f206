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

from yarn_bootstrap.cluster import failure, gpus, link, rpc, zygote
from yarn_bootstrap.cluster.door import Door
from yarn_bootstrap.cluster.messages import Briefing, Phase
from yarn_bootstrap.cluster.tasks import DUMP_SIGNAL
from yarn_bootstrap.errors import JobError
from yarn_bootstrap.training import quiet, request_ids


def _preload() -> None:
    quiet.hush()
    rpc.bypass_proxies()
    import pyarrow.fs  # noqa: F401
    import tensorflow.compat.v1  # noqa: F401

    from yarn_bootstrap.storage import plugin

    plugin.register()
    request_ids.make_unique()


def _run_job(briefing: Briefing, args: list[str]) -> None:
    import numpy

    numpy.random.seed()  # or every fork would draw the same numbers
    sys.argv = [briefing.job, *args]
    try:
        if briefing.job.endswith(".py"):
            # YARN makes each file a link into a folder of its own, so its siblings may be beside the link.
            sys.path[:0] = [str(Path(briefing.job).resolve().parent), str(Path(briefing.job).absolute().parent)]
            runpy.run_path(briefing.job, run_name="__main__")
        else:
            runpy.run_module(briefing.job, run_name="__main__", alter_sys=True)
    except SystemExit as exit_:
        if exit_.code not in (None, 0):
            raise


def _shut_down() -> None:
    """What the interpreter would do at its exit."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()


def _run_task(request: dict[str, Any], files: list[int]) -> NoReturn:
    line, dump, out, err = files
    os.dup2(out, 1)
    os.dup2(err, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable(dump)
    faulthandler.register(DUMP_SIGNAL, dump)
    briefing = Briefing(**request["briefing"])
    own = link.Link(socket.socket(fileno=line), briefing, request["secret"], *request["seat"])
    own.update(incarnation=request["incarnation"])
    own.crash_file = dump
    own.open()
    link.set_current(own)
    try:
        _preload()  # a no-op, unless it failed in the zygote
        from yarn_bootstrap.training import plain

        gpus.choose(own.role, f"{own.role} {own.index} on {own.host}", own.note)
        if os.environ.get(gpus.VARIABLE) and not sys.modules["tensorflow"].test.is_built_with_cuda():
            own.note("--gpus has no effect: this environment's TensorFlow is built for the CPU. Install `.[gpu]`.")
        if briefing.plain:
            with Door(own) as door:
                _run_job(briefing, plain.take_place(own, door))
                _shut_down()
                plain.serve_on(own)
        _run_job(briefing, briefing.args)
        if own.state.phase == Phase.STARTING:
            raise JobError(
                f"{briefing.job} ended without starting a job. End it like `MyJob().start()`, or use --plain."
            )
        _shut_down()
    except BaseException as error:  # noqa: BLE001 (it is reported)
        if briefing.on_cluster:
            traceback.print_exc()
        failure.halt(own, error)
    os._exit(0)


if __name__ == "__main__":
    try:
        _preload()
    except Exception:  # noqa: BLE001 (each task meets it again, and reports it)
        traceback.print_exc()
    gc.freeze()  # or the collector would walk, and so copy, all of TensorFlow in every fork
    zygote.serve(socket.socket(fileno=int(sys.argv[1])), _run_task)
