"""The list of runs survives files that this release did not write."""

import json

import pytest

from yarn_bootstrap.client import registry


@pytest.mark.parametrize("odd", ["", "[]", "{}", '{"id": 1}', '{"id": "x", "started": "noon"}', "\udcff"], ids=repr)
def test_an_odd_file_is_named_and_passed_over_as_is_an_unknown_key(tmp_path, monkeypatch, caplog, odd):
    monkeypatch.setenv("YARN_BOOTSTRAP_HOME", str(tmp_path))
    (entry := registry.Entry("run", "name")).save()
    entry.file.write_text(json.dumps(vars(entry) | {"of_a_later_release": 1}))
    (tmp_path / "runs/odd.json").write_text(odd, errors="surrogateescape")
    assert registry.entries() == [entry] and f"{tmp_path}/runs/odd.json" in caplog.text
