from support.events import saved_shapes, scalars


def test_every_worker_trains_the_global_network_and_has_its_own_summaries(user, tmp_path):
    flags = ["--ckp_dir", "model", "--epochs", "15", "--report_steps", "50"]
    status = user("run", "replica", "--", *flags).succeeded()

    assert status["metrics"]["test_accuracy"] > 0.88
    assert status["examples"] == 15 * 4000
    chief, other = (scalars(tmp_path / "model" / f"worker-{index}") for index in range(2))
    assert chief.keys() == {"loss", "steps_per_second", "test_accuracy"}
    assert other.keys() == {"loss", "steps_per_second"}
    assert min(chief["steps_per_second"] + other["steps_per_second"]) > 0
    assert len(chief["test_accuracy"]) > 1
    assert (tmp_path / "model" / f"model.ckpt-{status['global_step']}.index").exists()
    assert saved_shapes(tmp_path / "model") == {
        "global/weights1": [784, 100],
        "global/biases1": [100],
        "global/weights2": [100, 10],
        "global/biases2": [10],
        "global_step": [],
    }
