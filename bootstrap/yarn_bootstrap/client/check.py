"""Tries a job in a process of its own, and works out the memory to ask for."""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from yarn_bootstrap import scratch
from yarn_bootstrap.client import local
from yarn_bootstrap.errors import JobError, UsageError
from yarn_bootstrap.packaging.job_lookup import check_job, require_tensorflow
from yarn_bootstrap.protocol.config import RunConfig
from yarn_bootstrap.waiting import run_program

MIB = 1 << 20
BASE_MIB = 768  # of a ps that holds nothing, with its container's agent
SPARE_MIB = 512  # for a worker's agent, shuffle buffers and cached data
KERAS_COPIES = 6  # of its weights, that a Keras worker has in flight beside what one process holds
PS_COPIES = 3  # of its variables: themselves, those being saved, and gradients


def check(config: RunConfig) -> dict[str, Any]:
    """The job has this process's terminal, and prints to its stderr. The person who runs it sets the deadline."""
    local.check(config)
    found, temporary = _findings(config, {}, lambda command, env: subprocess.run(command, env=env, stdout=sys.stderr))
    status = found["status"]
    result = {"state": "failed" if status["exit_code"] else "succeeded", "exit_code": status["exit_code"]}
    result["error"] = status["error"] and re.sub(r"^worker 0 on \S+ failed", "the job failed", status["error"])
    if status["exit_code"]:
        return result
    notes = [note for note in status["notes"] if str(temporary) not in note]
    result |= {"steps": status["global_step"], "metrics": status["metrics"], "exported": bool(status["export_dir"])}
    result |= {"notes": notes} | {name: found[name] for name in ("columns", "weights", "tables")}
    return result | _memory(found, config.ps)


def flag_values(config: RunConfig, samples: Mapping[str, list[str]], may_be_absent: bool) -> dict[str, list[Any]]:
    """Has the job parse its flags, and then each of these values. It gives nothing for a flag that is not absl's."""
    with scratch.folder() as temporary:
        check_job(config.entry_point, local.search_path(config, temporary), may_be_absent)
    if not may_be_absent:
        require_tensorflow()
    what, seconds = f"{config.entry_point} to parse its flags", config.startup_timeout
    found, _ = _findings(config, {"samples": samples}, lambda line, env: run_program(line, seconds, what, env=env))
    if code := found["status"]["exit_code"]:
        raise (UsageError if code == UsageError.exit_code else JobError)(found["status"]["error"])
    return found["values"]


def _findings(
    config: RunConfig, asked: Mapping[str, Any], run: Callable[[list[str], Any], subprocess.CompletedProcess[Any]]
) -> tuple[dict[str, Any], Path]:
    """With the temporary folder that they may name."""
    with scratch.folder() as temporary:
        file, paths = temporary / "findings.json", local.search_path(config, temporary)
        file.write_text(json.dumps(asked))
        env = {**os.environ, **config.task_variables}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, env.get("PYTHONPATH")]))
        command = [sys.executable, "-P", "-m", "yarn_bootstrap.check", str(file), config.entry_point, *config.job_args]
        done, found = run(command, env), json.loads(file.read_text())
    if "status" not in found:
        said = "".join(f": {line}" for line in (done.stderr or "").splitlines()[-1:])
        raise JobError(f"the job's process ended with code {done.returncode}, before the check was over{said}")
    return found, temporary


def _memory(found: dict[str, Any], ps: int) -> dict[str, int]:
    """In MiB. A weight lives whole on one ps. An embedding table is spread, and counts only if it has `max_rows`."""
    weights, total = [each["bytes"] for each in found["weights"]], found["variable_bytes"]
    largest_share = max(weights, default=0) / (sum(weights) or 1)
    on_one_ps = total * min(1, 1 / max(ps, 1) + largest_share)
    worker = found["peak_bytes"] + KERAS_COPIES * sum(weights) * found["is_keras"]
    rows = sum(each["row_bytes"] * (each["max_rows"] or 0) for each in found["tables"])
    needs = {
        "worker_memory": SPARE_MIB + (worker + rows * (not ps)) / MIB,
        "ps_memory": BASE_MIB + (PS_COPIES * on_one_ps + rows / max(ps, 1)) / MIB,
    }
    return {name: math.ceil(size / 256) * 256 for name, size in needs.items()}
