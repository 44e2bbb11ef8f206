"""The manual's examples run as they are written, and give what it says."""

import re
import sys

import numpy as np
import pyarrow.parquet
import pytest

from support.manual import ROOT, figures, follow, section
from support.web import charts_in


def test_the_readmes_jobs_learn(user):
    out = follow(user, section("README.md", "A first job", "On YARN"))
    assert figures("test auc", out) == [pytest.approx(0.66, abs=0.02)] and figures("examples", out) == [40_000, 80_000]
    assert float(re.findall(r"loss (\S+),", out)[1]) < 0.6  # 0.69 before any training


@pytest.mark.slow
def test_the_keras_page(user):
    out = follow(user, (ROOT / "docs/keras.md").read_text().partition("\n## ")[0])
    assert "check passed" in out and figures("val auc", out)[0] > 0.55 and "model/1" in out


@pytest.mark.slow
def test_the_embeddings_page(user):
    out = follow(user, (ROOT / "docs/embeddings.md").read_text().partition("\n```python\nusers =")[0])
    assert figures("test auc", out) == [pytest.approx(0.71, abs=0.025)] and figures("table ads", out) == [200]
    test, scores = (pyarrow.parquet.read_table(user.folder / name) for name in ("ads/test.parquet", "scores"))
    clicked, chance = test["clicked"].to_numpy(), np.ravel(scores["output"].to_pylist())
    assert [-np.log(np.where(clicked, chance, 1 - chance)).mean()] == pytest.approx(figures("test loss", out), abs=1e-4)
    page = next(user.folder.glob("yarn-bootstrap-runs/*/*.html")).read_text()
    assert {name: points[-1][1] for name, points in charts_in(page)["Table rows"].items()} == {
        "ads": 200,
        "users": 2000,
    }


@pytest.mark.slow
@pytest.mark.timeout(1600)
def test_the_tuning_page(user):
    out = follow(user, (ROOT / "docs/tuning.md").read_text().partition("\n## MLflow")[0])
    assert float(re.search(r"best: lr-\d+, with test_accuracy (\S+)", out)[1]) > 0.9
    assert len(charts_in((user.folder / "lr.html").read_text())["loss"]) > 10


@pytest.mark.slow
def test_the_python_api(user):
    out = follow(user, section("docs/commands.md", "From Python", "A Skein spec"))
    assert re.match(r"local_\w+ pending\n", out) and "master the run has succeeded" in out
    assert re.search(r"test_accuracy': 0\.[89]\d*} .*/model/1\n5000\n$", out)


def test_the_reference_is_what_the_source_gives(user):
    result = user.start(sys.executable, ROOT / "scripts/reference").result()
    assert result.out == (ROOT / "docs/reference.md").read_text(), "run: scripts/reference > docs/reference.md"
