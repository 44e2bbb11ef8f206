"""The errors that we can explain. Each prints as one message, with no traceback, and has an exit code."""

STOPPED_EXIT_CODE = 3
INTERRUPTED_EXIT_CODE = 130
# A sweep knows by these words that a trial has failed for its values.
DIVERGED = "Try a lower --learning_rate, and look for bad values in the data."
GATE_FAILED = "--require asks for"


class BootstrapError(Exception):
    """The root of every error that this package raises on purpose."""

    exit_code = 1


class UsageError(BootstrapError):
    """A flag, argument or setting is wrong."""

    exit_code = 2


class JobError(BootstrapError):
    """The job's own code is at fault."""


class DataError(BootstrapError):
    """The input is missing, damaged or not what was declared."""


class ClusterError(BootstrapError):
    """YARN, HDFS or the network failed, and a retry may work."""

    exit_code = 75


class StorageUnavailable(ClusterError, OSError):
    """A file system gave no answer within its deadline."""


class Replaced(ClusterError):
    """This task was given up by its supervisor, and must do nothing more."""
