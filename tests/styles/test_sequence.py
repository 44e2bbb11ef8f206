import numpy as np

from support import records


def trends(count, seed):
    """Six timesteps of two features that rise (label 1) or fall. Only their order tells which."""
    random = np.random.default_rng(seed)
    labels = random.integers(0, 2, count)
    rising = np.sort(random.normal(size=(count, 6, 2)), axis=1)
    return np.where(labels[:, None, None], rising, rising[:, ::-1]).reshape(count, 12), labels


def test_it_learns_the_order_of_timesteps_from_csv_rows(user, tmp_path):
    for part, count in (("train", 1000), ("test", 200)):
        pairs = enumerate(zip(*trends(count, count), strict=True))
        rows = [[2**40 + n, 7 * n, *values.round(3), label] for n, (values, label) in pairs]
        records.write_csv(tmp_path / "data" / f"{part}.csv", rows)

    flags = ["--data_dir=data", "--timesteps=6", "--classes=2", "--units=8", "--epochs=5"]
    status = user("run", "sequence", "--", *flags).succeeded()

    assert status["metrics"]["test_accuracy"] > 0.95
    assert status["examples"] == 5000


def test_tfrecords_whose_label_is_not_last_are_fed_until_the_last_step(user, tmp_path):
    for part, count in (("train", 300), ("test", 200)):
        pairs = enumerate(zip(*trends(count, count), strict=True))
        rows = [{"user": n, "visit": 7 * n, "steps": values, "label": label} for n, (values, label) in pairs]
        records.write_tfrecords(tmp_path / "data" / f"{part}.tfrecords", rows)

    flags = ["--data_dir=data", "--timesteps=6", "--classes=2", "--units=8", "--train_steps=80"]
    status = user("run", "sequence", "--workers", "1", "--ps", "0", "--", *flags).succeeded()

    assert status["metrics"]["test_accuracy"] > 0.95
    assert status["global_step"] == 80
