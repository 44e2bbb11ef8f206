"""Skein's driver, the JVM through which we talk to YARN's ResourceManager, with deadlines and plain errors."""

import contextlib
import os
import subprocess
import threading
import warnings
import weakref
from typing import Any

import skein

from yarn_bootstrap import scratch
from yarn_bootstrap.client.yarn import preflight
from yarn_bootstrap.errors import ClusterError, UsageError
from yarn_bootstrap.protocol import rpc
from yarn_bootstrap.storage import hadoop_conf, hadoop_user

START_SECONDS = 120
CALL_SECONDS = 120
ADVICE = "Check its address in yarn-site.xml, and that it is up."
_VARIABLES = ("HADOOP_", "JAVA_HOME", "KRB5", "PATH", "SKEIN_", "YARN_")
_drivers: "weakref.WeakValueDictionary[object, Driver]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class _Client(skein.Client):
    def _call(self, method: str, req: Any, timeout: float | None = None) -> Any:
        try:
            return super()._call(method, req, timeout or CALL_SECONDS)
        except TimeoutError as error:
            raise ClusterError(
                f"YARN's ResourceManager gave no answer to `{method}` in {CALL_SECONDS} s.\n  {ADVICE}"
            ) from error
        except (ConnectionError, skein.DriverError) as error:
            raise ClusterError(f"YARN refused or failed `{method}`: {str(error).partition(chr(9))[0]}") from error
        except ValueError as error:
            raise UsageError(str(error)) from error


class Driver:
    """Starts the JVM in the background, since that takes seconds which packing and checking can use."""

    def __init__(self) -> None:
        hadoop_conf.find_java()
        preflight.find_yarn()
        self._login, self._proxy_user = hadoop_user.keytab_login() or (None, None), hadoop_user.proxy_user()
        rpc.bypass_proxies()
        held = contextlib.ExitStack()
        self._log = held.enter_context(scratch.folder()) / "driver.log"
        self._log.touch()
        weakref.finalize(self, held.close)
        self._result: _Client | Exception | None = None
        self._starting = threading.Thread(target=self._start, daemon=True)
        if not self._proxy_user:
            self._starting.start()
            return
        # With the variable, the driver finds no ticket. It is told whom to act for instead.
        del os.environ[hadoop_user.PROXY_USER]
        try:
            self._starting.start()
            self._starting.join(START_SECONDS)
        finally:
            os.environ[hadoop_user.PROXY_USER] = self._proxy_user

    def _start(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # its notice that it has made a certificate
                security = skein.Security.from_default()
            self._result = _Client(None, security, *self._login, log=str(self._log))
            weakref.finalize(self, _end, self._result)
        except (skein.SkeinError, ClusterError, OSError, subprocess.CalledProcessError) as error:
            self._result = error

    @property
    def is_broken(self) -> bool:
        return self._result._proc.poll() is not None if isinstance(self._result, _Client) else bool(self._result)

    @property
    def client(self) -> skein.Client:
        self._starting.join(START_SECONDS)
        if not isinstance(self._result, _Client):
            preflight.yarn()
            cause = self._result or f"it was not ready after {START_SECONDS} s"
            log = [line for line in self._log.read_text().splitlines() if not line.startswith("\t")]
            raise ClusterError(
                "\n  ".join([f"cannot start Skein's driver, which needs Java and Hadoop: {cause}", *log[-6:]])
            )
        return self._result

    def kill(self, app_id: str) -> None:
        self.client.kill_application(app_id, self._proxy_user)


def _end(client: _Client) -> None:
    client._proc.kill()  # Skein would wait for it without a deadline
    client.close()


def shared() -> Driver:
    """One JVM serves every run of this process that has the same cluster and login. It ends with its last holder."""
    with _lock:
        key = frozenset(each for each in os.environ.items() if each[0].startswith(_VARIABLES))
        if not (driver := _drivers.get(key)) or driver.is_broken:
            driver = _drivers[key] = Driver()
        return driver
