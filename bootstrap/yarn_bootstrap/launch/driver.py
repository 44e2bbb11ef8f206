"""Skein's driver, the JVM through which we talk to YARN's ResourceManager, with deadlines and plain errors."""

import shutil
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any, Self

import skein

from yarn_bootstrap.cluster import rpc
from yarn_bootstrap.errors import ClusterError, UsageError

START_SECONDS = 120
CALL_SECONDS = 120


class _Client(skein.Client):
    def _call(self, method: str, req: Any, timeout: float | None = None) -> Any:
        try:
            return super()._call(method, req, timeout or CALL_SECONDS)
        except TimeoutError as error:
            raise ClusterError(f"YARN's ResourceManager gave no answer to `{method}` in {CALL_SECONDS} s") from error
        except (ConnectionError, skein.DriverError) as error:
            raise ClusterError(f"YARN refused or failed `{method}`: {str(error).partition(chr(9))[0]}") from error
        except ValueError as error:
            raise UsageError(str(error)) from error


class Driver:
    """Starts the JVM in the background, since that takes seconds which packing and checking can use."""

    def __init__(self) -> None:
        if not shutil.which("yarn"):
            raise UsageError(
                "Hadoop's `yarn` is not on PATH. To try YARN without a cluster: yarn-bootstrap minicluster start"
            )
        rpc.bypass_proxies()
        self._log = tempfile.NamedTemporaryFile(prefix="skein-driver-", suffix=".log")  # noqa: SIM115 (see __exit__)
        self._result: _Client | Exception | None = None
        self._starting = threading.Thread(target=self._start, daemon=True)
        self._starting.start()

    def _start(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # its notice that it has made a certificate
                security = skein.Security.from_default()
            self._result = _Client(security=security, log=self._log.name)
        except (skein.SkeinError, ClusterError, OSError, subprocess.CalledProcessError) as error:
            self._result = error

    @property
    def client(self) -> skein.Client:
        self._starting.join(START_SECONDS)
        if not isinstance(self._result, _Client):
            cause = self._result or f"it was not ready after {START_SECONDS} s"
            log = [line for line in Path(self._log.name).read_text().splitlines() if not line.startswith("\t")]
            raise ClusterError(
                "\n  ".join([f"cannot start Skein's driver, which needs Java and Hadoop: {cause}", *log[-6:]])
            )
        return self._result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self._result, _Client):  # one that is still starting ends when this process does
            self._result._proc.kill()  # Skein would wait for it without a deadline
            self._result.close()
        self._log.close()
