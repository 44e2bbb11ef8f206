from support.events import scalars


def test_it_learns_in_its_own_session_and_leaves_summaries(user, tmp_path):
    flags = ["--ckp_dir", "model", "--train_steps", "300", "--checkpoint_secs", "0.2", "--keep_checkpoints", "2"]
    result = user("run", "softmax", "--", *flags)

    status = result.succeeded()
    assert status["metrics"]["test_accuracy"] > 0.87
    assert 300 <= status["global_step"] <= 302  # StopAtStepHook looks only after a step
    assert status["examples"] == 128 * status["global_step"]
    assert scalars(tmp_path / "model").keys() >= {"loss", "accuracy"}
    assert len(list(tmp_path.glob("model/model.ckpt-*.index"))) == 2
    assert "WARNING" not in result.err
