"""Finds the variables of which a step uses only some rows."""

import collections
from dataclasses import dataclass

import tensorflow.compat.v1 as tf

from yarn_bootstrap.training.exchange.placement import SHAPES, Placement, in_control_flow, size_of

WHOLE_BYTES = 32 << 10  # up to this size a table travels whole, which costs less than finding its rows


@dataclass(eq=False)
class Table:
    """The other properties name tensors that the worker's graph has for it."""

    variable: tf.Variable
    gathers: list[tf.Operation]

    @property
    def size(self) -> int:
        return self.variable.shape.as_list()[0]

    @property
    def ids(self) -> str:
        """The distinct ones of a batch."""
        return f"{self.variable.op.name}/exchange_ids:0"

    @property
    def rows(self) -> str:
        return f"{self.variable.op.name}/exchange_rows:0"

    @property
    def places(self) -> list[str]:
        """For each gather, where its ids are among the distinct ones."""
        return [f"{gather.name}/exchange_places:0" for gather in self.gathers]


def source_of(placement: Placement, tensor: tf.Tensor) -> tf.Operation | None:
    """The variable on a ps that this tensor is, or is a plain read of."""
    while tensor.op.type in ("Identity", "ReadVariableOp"):
        tensor = placement.inputs(tensor.op)[0]
    return placement.shared_root(tensor) if tensor.op.type != "RefSwitch" else None


def has_static_shape(placement: Placement, op: tf.Operation) -> tf.Variable | None:
    """The variable whose shape this op gives, if that is known without it."""
    if op.type in SHAPES and not in_control_flow(op) and (source := source_of(placement, op.inputs[0])):
        variable = placement.variables.get(source)
        return variable if variable is not None and variable.shape.is_fully_defined() else None
    return None


def _gathers_rows(op: tf.Operation) -> bool:
    if op.type not in ("GatherV2", "ResourceGather") or in_control_flow(op) or op.get_attr("batch_dims"):
        return False
    return op.type == "ResourceGather" or tf.get_static_value(op.inputs[2]) == 0


def find(placement: Placement, ops: set[tf.Operation]) -> list[Table]:
    """`ops` are those that the worker would run if it had every variable whole."""
    users = collections.defaultdict(list)
    for op in sorted(ops, key=placement.order.__getitem__):
        if op.type not in ("Identity", "ReadVariableOp") and has_static_shape(placement, op) is None:
            for place, tensor in enumerate(placement.inputs(op)):
                if source := source_of(placement, tensor):
                    users[source].append(op if place == 0 and _gathers_rows(op) else None)
    found = [Table(placement.variable(source), gathers) for source, gathers in users.items() if all(gathers)]
    return [table for table in found if size_of(table.variable) > WHOLE_BYTES]
