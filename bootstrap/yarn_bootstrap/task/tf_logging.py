"""Keeps TensorFlow's notices about itself out of the output. Call it before importing TensorFlow, where possible."""

import logging
import os

_NOISE = ("deprecated", "will be removed in a future version", "Error reported to Coordinator")


def hush() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # whatever matters reaches us as an exception
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    logging.getLogger("tensorflow").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in _NOISE)
