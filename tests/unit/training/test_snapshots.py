"""A run stays with the snapshot that it began with."""

import deltalake
import pyarrow as pa
import pytest
import tensorflow.compat.v1 as tf

from support import in_process
from support.counting import saved
from support.keyed import markers
from yarn_bootstrap import YarnBootstrap, open_data
from yarn_bootstrap.errors import DataError, UsageError
from yarn_bootstrap.predict.config import PredictConfig
from yarn_bootstrap.protocol.messages import SNAPSHOTS_PREFIX
from yarn_bootstrap.supervisor.provenance import Provenance


class Counting(YarnBootstrap):
    def worker_do(self, server, cluster_spec, task_id):
        seen = tf.get_variable("seen", initializer=tf.zeros(200))
        loss = -tf.reduce_sum(tf.gather(seen, open_data()[0].shuffle_batch(10)["id"]))
        train_op = self.minimize(tf.train.GradientDescentOptimizer(1), loss)
        with self.session(server) as session:
            while not session.should_stop():
                session.run(train_op)


def test_a_resumed_run_reads_its_own_snapshot_however_the_table_has_changed(tmp_path):
    def train(folder="run", **flags):
        return in_process.train(Counting(), tmp_path / folder, data_dir=table, epochs=1, **flags)

    deltalake.write_deltalake(table := str(tmp_path / "table"), pa.table({"id": range(100)}))
    train(train_steps=3)
    train("gone", train_steps=3)
    order = PredictConfig("model", [table], "dest")
    first = order.files()
    deltalake.write_deltalake(table, pa.table({"id": range(100, 200)}), mode="overwrite")

    assert f"reads version 0 of {table}, which it began with, though the newest is 1" in train().notes[0]
    assert saved(tmp_path / "run")["seen"].tolist() == [1] * 100 + [0] * 100
    assert markers(tmp_path / "run")[-1]["position"]["snapshots"][table]["version"] == 0
    assert PredictConfig.from_json(order.to_json()).files() == first
    with pytest.raises(UsageError, match="data position in other input files"):
        train(data_version=1)
    train(reset_data_position=True)
    assert saved(tmp_path / "run")["seen"].tolist() == [1] * 200

    deltalake.DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DataError, match=f"cannot read version 0 of {table}: its file .* is gone"):
        train("gone")


def test_the_provenance_repeats_a_run_on_its_snapshot():
    agreed = {f"{SNAPSHOTS_PREFIX}key": {"/t": {"version": 4}}}
    found = Provenance({"command": ["run", "--", "--data_dir=/t"]}).describe(agreed)
    assert (found["snapshots"], found["command"]) == ({"/t": 4}, "run -- --data_dir=/t --data_version=4")
