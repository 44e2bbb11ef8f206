"""Two network namespaces with a slow link between them, and no other way in or out."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from support.runs import until

ADDRESSES = {"ps": "10.77.0.1", "worker": "10.77.0.2"}


class Wire:
    def __init__(self, folder: Path) -> None:
        self._switch = folder / "switch"

    def inside(self, role: str) -> list[str]:
        return ["ip", "netns", "exec", _namespace(role)]

    def _ip(self, role: str, words: str) -> bytes:
        return subprocess.check_output(["ip", "-n", _namespace(role), *words.split()], timeout=30)

    @contextlib.contextmanager
    def laid(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for role, address in ADDRESSES.items():
                subprocess.run(["ip", "netns", "add", _namespace(role)], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", _namespace(role)], check=True)
                for words in ("tuntap add wire mode tap", f"address add {address}/24 dev wire", "link set lo up"):
                    self._ip(role, words)
                self._ip(role, "link set wire txqueuelen 10000 up")
            stack.enter_context(
                self._running("ps", "vde_switch", "--hub", "--tap", "wire", "--sock", str(self._switch))
            )
            until("vde_switch", (self._switch / "ctl").exists, 30)
            yield

    def delayed(self, milliseconds: int) -> contextlib.AbstractContextManager[None]:
        """The link is up only within this. The delay is each way's. Connections outlast a change of it."""
        return self._running("worker", "wirefilter", "-v", f"{self._switch}:tap://wire", "-d", str(milliseconds))

    @contextlib.contextmanager
    def _running(self, role: str, *command: str) -> Iterator[None]:
        with subprocess.Popen(
            [*self.inside(role), *command], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        ) as process:
            try:
                yield
            finally:
                process.terminate()

    def bytes_carried(self) -> int:
        counts = json.loads(self._ip("ps", "-json -stats link show wire"))[0]["stats64"]
        return counts["rx"]["bytes"] + counts["tx"]["bytes"]


def _namespace(role: str) -> str:
    return f"speed-{os.getpid()}-{role}"
