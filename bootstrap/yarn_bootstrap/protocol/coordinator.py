"""The coordinator's calls. The server's table and the clients are both made from these classes.

They are too frequent, and their answers too urgent, to be polled through the store. Arguments go by position, as JSON,
so a tuple arrives as a list. Any call but those of `Log` raises Replaced once the supervisor has given its caller up.
"""

from typing import Any, NamedTuple, Protocol, TypedDict

Position = dict[str, Any]  # in each of a run's inputs, as a checkpoint stores it


class SplitProgress(NamedTuple):
    """How much of a split is done: its first `start` records, and of the good ones after those, a set."""

    start: int = 0
    trained: str = "0"  # in hexadecimal; bit i stands for the i-th


class Lease(NamedTuple):
    split_id: int  # its place among the splits of all epochs
    split: int
    start: int
    trained: str


class Round(TypedDict, total=False):
    """Either `parts`, which the caller must apply, or the other three, which let it go on."""

    parts: list[tuple[int, int]]  # each worker whose gradients count, with its rows
    round: int
    step: int
    counted: bool


class Members(TypedDict):
    """Workers, by incarnation."""

    present: list[int]
    idle: list[int]
    most: int  # that the run has had at once


class Due(TypedDict):
    epochs: int  # of the first input, that are wholly trained on
    is_over: bool  # no other follows
    mark: int  # of a pause at a step that every worker has reached, or 0


class Splits(Protocol):
    """Shares out the data. Inputs are numbered in the order in which each worker opens them."""

    def declare_input(self, number: int, fingerprint: str, splits: int, epochs: int | None, seed: int, /) -> None: ...
    def take(self, number: int, wanted: int, saw_records: bool, /) -> list[Lease] | None:
        """Splits to read. An empty list means that others hold the rest, and None that all is done."""

    def acknowledge(self, number: int, progress: list[tuple[int, SplitProgress | None]], saw_records: bool, /) -> None:
        """By split id. None stands for all of that split."""

    def count(self, number: int, read: int, skipped: int, /) -> tuple[int, int, bool]:
        """Add to an input's records, if bad ones are skipped. Returns the totals, and whether they span an epoch."""

    def position(self) -> Position: ...


class Barrier(Protocol):
    """Keeps synchronous steps in time. A call that returns None has waited a second in vain."""

    def arrive(self, began_in: int | None, rows: int, quorum: int | None, /) -> Round | None: ...
    def await_round(self, quorum: int | None, /) -> Round | None: ...
    def applied(self, step: int, quorum: int | None, /) -> Round | None: ...
    def set_idle(self) -> None:
        """The caller has run out of data, and is not to be waited for."""

    def set_busy(self) -> None: ...
    def members(self) -> Members:
        """For the exchange, whose barrier is on a ps."""


class Progress(Protocol):
    """Where training begins and ends."""

    def begin(self, position: Position, afresh: bool, /) -> bool:
        """The chief has set the variables. Returns whether the data is all trained on already."""

    def set_exchange_port(self, ps: int, port: int, /) -> None: ...
    def exchange_port(self, ps: int, /) -> int | None: ...
    def has_begun(self) -> bool: ...
    def leave(self) -> None:
        """The caller trains no more, and gives its splits back."""

    def close(self) -> bool:
        """End the training for all, if no worker is still at it."""

    def is_closed(self) -> bool:
        """Whether the chief has begun its last checkpoint, which no step may follow."""

    def saved(self, prefix: str, last: bool, /) -> None: ...
    def newest_checkpoint(self) -> tuple[str, bool]: ...
    def evaluated(self) -> None:
        """The evaluator is through with the last checkpoint."""

    def is_evaluated(self, insist: bool, /) -> bool:
        """Unless the caller insists, it is true also while there is no evaluator to wait for."""


class Pauses(Protocol):
    """Holds the workers while the chief validates or runs callbacks: at the end of an epoch, or at a step."""

    def hold(self, by_epoch: bool, state: dict[str, Any], /) -> None:
        """Before training begins. With `by_epoch`, the first input gives out only the epochs that `resume` opens."""

    def enter(self) -> None:
        """The caller takes steps from now on, so a pause at a step waits for it."""

    def wait_at(self, mark: int, /) -> bool | None:
        """Whether to go on after the pause of this number. None while it lasts."""

    def add_sums(self, sums: list[float], /) -> None:
        """Add to this epoch's training metrics."""

    def due(self) -> Due: ...
    def state(self) -> dict[str, Any]:
        """What the chief last gave, with `sums`. A checkpoint stores it, and a new chief goes on from it."""

    def keep(self, state: dict[str, Any], /) -> None:
        """Replace these keys of the state."""

    def resume(self, epochs: int, mark: int, stop: bool, /) -> None:
        """Open so many epochs, and end the pauses up to `mark`. With `stop`, no worker gets more data."""


class SharedValues(Protocol):
    def set_if_absent(self, key: str, value: Any, /) -> Any:
        """The first value that any task offered for this key, for the rest of the run. An offer of None only asks."""

    def lock(self, key: str, /) -> bool:
        """Whether the caller holds this lock now. It keeps it until `unlock`, or until it is lost."""

    def unlock(self, key: str, /) -> None: ...
    def add(self, key: str, numbers: list[int], /) -> list[int]:
        """Add to some counters, and return their totals."""

    def cluster(self) -> dict[str, list[str]]:
        """Each task's HOST:PORT, by role and index. "" marks a slot that has had none yet."""

    def add_addresses(self, host: str, addresses: list[str], /) -> None:
        """Say which addresses a host's connections come from."""

    def addresses(self) -> list[str]:
        """Those of every host that holds a slot."""


class Fencing(Protocol):
    def confirm(self) -> None:
        """Only make sure that the caller has not been replaced."""


class Log(Protocol):
    """Open to a replaced task too, since its last lines may say why."""

    def log(self, role: str, index: int, container: str, end: int, texts: list[str], /) -> None: ...
    def run_id(self) -> str:
        """Needs no secret: by this, a run of any release learns that this one lives."""
