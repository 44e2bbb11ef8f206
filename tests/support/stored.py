"""What earlier releases stored. See tests/fixtures/README.md."""

import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN_ID = "local_20261226_081633_a879"


def restore(version, folder):
    """Copy it to `folder`, and point its full paths there."""
    shutil.copytree(FIXTURES / f"v{version}", folder, dirs_exist_ok=True)
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace("/srv/nightly", str(folder)))
    return folder
