"""Results go to stdout, as text or as one JSON object."""

import argparse
import json
from collections.abc import Mapping


def emit(args: argparse.Namespace, result: Mapping[str, object], text: str) -> None:
    """Print a command's result. Call it once."""
    print(json.dumps(result) if args.json else text, flush=True)
