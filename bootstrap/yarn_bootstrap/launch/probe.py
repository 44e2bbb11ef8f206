"""What `doctor --deep` runs on a node, whose `--env` may hold another release. So this module never moves."""

import sys

from yarn_bootstrap.client.yarn import probe

if __name__ == "__main__":
    probe.main(sys.argv[1])
