"""A worker's calls to all ps at once. Values go by the names that they have in the worker's graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from yarn_bootstrap.job_flags import settings
from yarn_bootstrap.ps import means, wire
from yarn_bootstrap.ps.client import Client
from yarn_bootstrap.training.embedding.keyed_table import KeyedTable
from yarn_bootstrap.training.exchange.keyed_calls import KeyedCall
from yarn_bootstrap.training.exchange.nodes import value_name
from yarn_bootstrap.training.exchange.placement import ps_of
from yarn_bootstrap.training.exchange.plan import Plan
from yarn_bootstrap.training.exchange.ps_graph import Definition, Writes
from yarn_bootstrap.training.exchange.tables import KeyedRows, VariableTable
from yarn_bootstrap.training.exchange.worker_graph import WorkerGraph


class Request(NamedTuple):
    ps: int
    head: wire.Head
    inputs: list[str]
    outputs: list[str]
    keyed: KeyedCall | None = None  # the same one for every ps


class Answer(NamedTuple):
    values: dict[str, np.ndarray]
    heads: dict[int, wire.Head]  # by ps


class Calls:
    """Each answer has the current value of every variable in `shared`, and the rows of the ids that were sent."""

    def __init__(self, worker: WorkerGraph, clients: list[Client]) -> None:
        self._worker, self._clients = worker, clients
        self.shared: dict[tf.Operation, tf.Variable] = {}
        self._numbers: dict[tuple[int, Definition], int] = {}
        self._requests: dict[Any, list[Request]] = {}
        kinds = worker.placement.update.kinds if settings.gradient_bits == 16 else {}
        self._narrowed = {name for name, kind in kinds.items() if kind != means.IDS}

    def share(self, variables: list[tf.Variable]) -> bool:
        """Whether any of them is new."""
        if new := {each.op: each for each in variables if each.op not in self.shared}:
            self.shared, self._requests = dict(sorted((self.shared | new).items(), key=lambda pair: pair[0].name)), {}
        return bool(new)

    def forget(self) -> None:
        """The plans so far."""
        self._requests = {}

    def pull(self, only_rows: bool) -> list[Request]:
        if only_rows not in self._requests:
            requests = [self._run(self._nothing(ps), not only_rows) for ps in range(len(self._clients))]
            self._requests[only_rows] = self._with_keyed(requests, {}) or [each for each in requests if each.outputs]
        return self._requests[only_rows]

    def step(self, plan: Plan, with_sides: bool = True) -> list[Request]:
        if (plan, with_sides) not in self._requests:
            requests = [self._step(plan, ps, with_sides) for ps in range(len(self._clients))]
            self._requests[plan, with_sides] = self._with_keyed(requests, plan.pushes) or [
                each for each in requests if each.outputs or each.ps in plan.sides or each.ps in plan.updates
            ]
        return self._requests[plan, with_sides]

    def _with_keyed(self, requests: list[Request], pushes: Mapping[tf.Operation, KeyedTable]) -> list[Request]:
        """All of them if the call is about an embedding table, and otherwise none."""
        reads = [table for table in self._worker.tables if isinstance(table, KeyedRows)]
        keyed = KeyedCall(pushes, reads, len(requests))
        return [each._replace(head=each.head | keyed.head, keyed=keyed) for each in requests if pushes or reads]

    def _nothing(self, ps: int) -> Writes:
        return Writes(self._worker.placement, ps)

    def _step(self, plan: Plan, ps: int, with_sides: bool) -> Request:
        side = plan.sides.get(ps) if with_sides else None
        if ps not in plan.updates and not (plan.updates and plan.pushes):
            return self._run(side or self._nothing(ps))
        writes = plan.updates.get(ps) or self._nothing(ps)
        update, kinds = self._run(writes), self._worker.placement.update.kinds
        head = {
            "call": "arrive",
            "leader": min(plan.updates),
            "quorum": settings.replicas_to_aggregate,
            "update": update.head["program"],
            "kinds": [kinds.get(tensor.name, means.SAME) for tensor in writes.inputs],
            "pull": self._run(self._nothing(ps)).head["program"],
            "side": side and self._load(ps, side.definition([], [])),
            "side_inputs": len(side.inputs) if side else 0,
        }
        inputs, outputs = ([each.name for each in some] for some in ((side.inputs, side.outputs) if side else ((), ())))
        return Request(ps, head, inputs + update.inputs, outputs + update.outputs)

    def _run(self, writes: Writes, with_variables: bool = True) -> Request:
        variables = [each for op, each in self.shared.items() if ps_of(op) == writes.ps and with_variables]
        tables = [t for t in self._worker.tables if isinstance(t, VariableTable) and ps_of(t.variable.op) == writes.ps]
        inputs = [*(tensor.name for tensor in writes.inputs), *(table.ids for table in tables)]
        outputs = [tensor.name for tensor in writes.outputs] + [value_name(each.op) for each in variables]
        head = {"call": "run", "program": self._load(writes.ps, writes.definition(variables, tables))}
        return Request(writes.ps, head, inputs, outputs + [table.rows for table in tables])

    def _load(self, ps: int, definition: Definition) -> int:
        if (ps, definition) not in self._numbers:
            head = {"call": "load", "feeds": definition.feeds, "fetches": definition.fetches}
            answer, _ = self._clients[ps].call(head, [np.frombuffer(definition.graph, np.uint8)])
            self._numbers[ps, definition] = answer["program"]
        return self._numbers[ps, definition]

    def make(self, requests: list[Request], values: Mapping[str, Any], more: wire.Head | None = None) -> Answer:
        """Every ps has its call before any answer is read. `more` is added to each head."""
        keyed = requests[0].keyed if requests else None
        for_tables, picks = keyed.split(values) if keyed else ([[]] * len(requests), [])
        for request, last in zip(requests, for_tables, strict=True):
            arrays = [self._array(name, values[name]) for name in request.inputs] + last
            self._clients[request.ps].send(request.head | more if more else request.head, arrays)
        answer, errors, rows = Answer({}, {}), [], []
        for request in requests:
            try:
                answer.heads[request.ps], arrays = self._clients[request.ps].receive()
                answer.values.update(zip(request.outputs, arrays[: len(request.outputs)], strict=True))
                rows.append(arrays[len(request.outputs) :])
            except tf.errors.OpError as error:  # the job may catch it and go on, so no answer may stay unread
                errors.append(error)
        if errors:
            raise errors[0]
        if keyed:
            answer.values.update(keyed.join(picks, rows))
        return answer

    def _array(self, name: str, value: Any) -> np.ndarray:
        array = np.asarray(value)
        return array.astype(wire.DTYPES["bfloat16"]) if name in self._narrowed and array.dtype == np.float32 else array

    def close(self) -> None:
        for client in self._clients:
            client.close()
