"""Answers the workers' calls, on a thread for each connection.

| Call | Does |
|---|---|
| `load` | takes a program, and returns its number on this connection |
| `run` | runs one on the call's arrays, and returns what it fetches |
| `arrive` | runs `side` at once, `update` on the round's mean gradients, and then `pull` |
| `decisions` | tells another ps which workers made up the rounds |

`embedding/service.py` has the calls about embedding tables, and their part of `run` and `arrive`.
"""

import hashlib
import logging
import socket
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError

from yarn_bootstrap.errors import BootstrapError, JobError
from yarn_bootstrap.protocol.messages import PS
from yarn_bootstrap.ps import wire
from yarn_bootstrap.ps.client import Client
from yarn_bootstrap.ps.embedding import service
from yarn_bootstrap.ps.means import combined
from yarn_bootstrap.ps.program import Program
from yarn_bootstrap.ps.rounds import Arrival, Rounds
from yarn_bootstrap.task import failure
from yarn_bootstrap.task.context import TaskContext


@dataclass
class _Load:
    """What a worker brings to a round."""

    examples: int
    update: Program  # it ends by doing what `pull` does
    kinds: list[str]
    inputs: list[np.ndarray]
    pull: Program
    ids: list[np.ndarray]
    tables: service.Step
    answer: list[np.ndarray] | None = None
    applied_at: float = 0.0


class Server:
    """`admits` is asked about each caller's IP address, before anything is read from it."""

    def __init__(self, task: TaskContext, target: str, listener: socket.socket, admits: Callable[[str], bool]) -> None:
        self._task, self._target, self._listener, self._admits = task, target, listener, admits
        self._programs: weakref.WeakValueDictionary[bytes, Program] = weakref.WeakValueDictionary()
        self._loading = threading.Lock()
        self._tables = service.Service(task, task.index, len((task.cluster or {})[PS]))
        self._rounds = Rounds(self._apply, task.barrier.members, self._ask_leader)
        self._leader_index = 0
        self._leader: Client | None = None

    def start(self) -> None:
        threading.Thread(target=self._accept, name="exchange", daemon=True).start()
        self._task.progress.set_exchange_port(self._task.index, self._listener.getsockname()[1])

    def _accept(self) -> None:
        while True:
            try:
                connected, (host, *_) = self._listener.accept()
            except OSError as error:  # such as too many open files. The caller tries again, and has a deadline
                logging.warning("cannot accept a worker's connection: %s", error)
                time.sleep(1)
                continue
            if self._admits(host):
                threading.Thread(target=self._serve, args=(connected, host), name="exchange", daemon=True).start()
            else:
                connected.close()

    def _serve(self, connected: socket.socket, host: str) -> None:
        connection, programs = wire.Connection(connected), list[Program]()
        try:
            connection.watch_link(3 * self._task.run_info.config.heartbeat_timeout)
            connection.ask_for(self._task.secret)
            while True:
                request = connection.receive()
                try:
                    connection.send(*self._answer(programs, *request))
                except (BootstrapError, tf.errors.OpError) as error:
                    connection.send({"error": type(error).__name__, "message": getattr(error, "message", str(error))})
        except (wire.Malformed, LookupError, TypeError, ValueError, ArithmeticError, DecodeError) as error:
            logging.warning("ending a connection from %s: %.300s", host, error)
        except OSError as error:  # if it was a worker that is still needed, the supervisor will know
            logging.debug("a connection from %s has ended: %s", host, error)
        except Exception as error:  # noqa: BLE001 (it is reported)
            failure.halt(self._task, error)
        finally:
            connection.close()

    def _answer(self, programs: list[Program], head: wire.Head, arrays: list[np.ndarray]) -> wire.Message:
        match head["call"]:
            case "run":
                program, (arrays, tables) = programs[head["program"]], self._tables.split(head, arrays)
                self._tables.apply([tables])  # before the global step counts it
                return {"round": self._rounds.number}, program.run(program.checked(arrays)) + tables.rows()
            case "arrive":
                return self._arrive(programs, head, arrays)
            case "load":
                programs.append(self._load(arrays[0].tobytes(), head["feeds"], head["fetches"]))
                return {"program": len(programs) - 1}, []
            case "decisions":
                return {"decisions": self._rounds.decisions(head["known"])}, []
            case str(call) if call.startswith(service.PREFIX):
                return self._tables.answer(head, arrays)
        raise ValueError("there is no such call")

    def _load(self, definition: bytes, feeds: list[str], fetches: list[str]) -> Program:
        """Workers with the same graph share one."""
        key = hashlib.sha256(definition + repr((feeds, fetches)).encode()).digest()
        with self._loading:
            program = self._programs.get(key) or Program(self._target, definition, feeds, fetches)
            self._programs[key] = program
        return program

    def _arrive(self, programs: list[Program], head: wire.Head, arrays: list[np.ndarray]) -> wire.Message:
        """The arrays are those of `side`, then those of `update`, whose last ones are the ids for `pull`."""
        update, kinds, fetched = programs[head["update"]], head["kinds"], []
        arrays, tables = self._tables.split(head, arrays)
        if head["side"] is not None:
            side, count = programs[head["side"]], head["side_inputs"]
            fetched, arrays = side.run(side.checked(arrays[:count])), arrays[count:]
        arrays = update.checked(arrays)
        inputs, ids = arrays[: len(kinds)], arrays[len(kinds) :]
        load = _Load(head["examples"], update, kinds, inputs, programs[head["pull"]], ids, tables)
        arrival, arrived_at = Arrival(int(head["worker"]), load, head["round"], head["quorum"]), time.monotonic()
        self._leader_index = head["leader"]
        (self._rounds.lead if head["leader"] == self._task.index else self._rounds.follow)(arrival)
        if arrival.error:
            raise arrival.error
        news = {"round": arrival.round, "counted": arrival.counted, "waited": max(0, load.applied_at - arrived_at)}
        pulled = load.pull.run(load.pull.checked(load.ids)) if load.answer is None else load.answer
        return news, fetched + pulled + tables.rows()

    def _ask_leader(self, known: int) -> Any:
        self._leader = self._leader or Client(self._task, self._leader_index)
        return self._leader.call({"call": "decisions", "known": known})[0]["decisions"]

    def _apply(self, arrivals: list[Arrival]) -> None:
        loads: list[_Load] = [arrival.load for arrival in arrivals]
        first, now, total = loads[0], time.monotonic(), sum(load.examples for load in loads)
        shapes = [(load.kinds, [shard for shard, _ in load.tables.gradients]) for load in loads]
        if any(each != shapes[0] for each in shapes):
            raise JobError("under --update sync all workers must build the same update, and these differ")
        weights = [load.examples / total for load in loads]
        columns = zip(*(load.inputs for load in loads), strict=True)
        means = [combined(kind, arrays, weights) for kind, arrays in zip(first.kinds, columns, strict=True)]
        self._tables.apply([load.tables for load in loads], weights)
        first.answer = first.update.run([*means, *first.ids])
        for load in loads:
            load.applied_at = now
            if load.pull is first.pull and not load.ids:
                load.answer = first.answer
