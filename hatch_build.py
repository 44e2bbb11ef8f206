"""Compiles the C part of the TensorFlow plugin with Zig, a build requirement, so that users need no compiler."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "bootstrap/yarn_bootstrap/storage/plugin/shim.c"
FLAGS = ["-shared", "-fPIC", "-O2", "-s", "-std=c11", "-fvisibility=hidden", "-Wall", "-pthread"]


class PluginBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise RuntimeError(f"yarn-bootstrap runs on Linux only, and this is {sys.platform}")
        machine = platform.machine()
        source = Path(self.root, SOURCE)
        self._scratch = tempfile.TemporaryDirectory()
        library = Path(self._scratch.name, "shim.so")
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.2.17"]
        # Zig's own cache is under the home folder, which a build may not have.
        environment = {"ZIG_GLOBAL_CACHE_DIR": self._scratch.name, "ZIG_LOCAL_CACHE_DIR": self._scratch.name}
        subprocess.run([*compiler, *FLAGS, "-o", library, source], check=True, env=os.environ | environment)
        if version == "editable":
            source.with_suffix(".so").unlink(missing_ok=True)  # writing over it would crash processes that use it
            shutil.copy(library, source.parent)
        else:
            build_data["force_include"][str(library)] = "yarn_bootstrap/storage/plugin/shim.so"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_17_{machine}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
