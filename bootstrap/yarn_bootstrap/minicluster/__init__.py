"""Real Hadoop daemons on loopback, for trying YARN without having a cluster, and for tests."""

from yarn_bootstrap.minicluster.cluster import MiniCluster
from yarn_bootstrap.minicluster.site import Options

__all__ = ["MiniCluster", "Options"]
