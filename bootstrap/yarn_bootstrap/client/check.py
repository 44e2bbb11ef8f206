"""Tries a job in a process of its own, and works out the memory to ask for."""

import json
import math
import os
import re
import subprocess
import sys
from typing import Any

from yarn_bootstrap import scratch
from yarn_bootstrap.client import local
from yarn_bootstrap.errors import JobError
from yarn_bootstrap.protocol.config import RunConfig

MIB = 1 << 20
BASE_MIB = 768  # of a ps that holds nothing, with its container's agent
SPARE_MIB = 512  # for a worker's agent, shuffle buffers and cached data
KERAS_COPIES = 6  # of its weights, that a Keras worker has in flight beside what one process holds
PS_COPIES = 3  # of its variables: themselves, those being saved, and gradients


def check(config: RunConfig) -> dict[str, Any]:
    """The job has this process's terminal, and prints to its stderr. The person who runs it sets the deadline."""
    local.check(config)
    with scratch.folder() as temporary:
        file, paths = temporary / "findings.json", local.search_path(config, temporary)
        env = {**os.environ, **config.task_variables}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, env.get("PYTHONPATH")]))
        command = [sys.executable, "-P", "-m", "yarn_bootstrap.check", str(file), config.entry_point, *config.job_args]
        code = subprocess.run(command, env=env, stdout=sys.stderr).returncode
        found = json.loads(file.read_text()) if file.exists() else {}
    if "status" not in found:
        raise JobError(f"the job's process ended with code {code}, before the check was over")
    status = found["status"]
    result = {"state": "failed" if status["exit_code"] else "succeeded", "exit_code": status["exit_code"]}
    result["error"] = status["error"] and re.sub(r"^worker 0 on \S+ failed", "the job failed", status["error"])
    if status["exit_code"]:
        return result
    notes = [note for note in status["notes"] if str(temporary) not in note]
    result |= {"steps": status["global_step"], "metrics": status["metrics"], "exported": bool(status["export_dir"])}
    result |= {"notes": notes} | {name: found[name] for name in ("columns", "weights", "tables")}
    return result | _memory(found, config.ps)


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
