"""Pack the Python that runs this command, with its packages, into an archive for YARN's nodes."""

import argparse
from pathlib import Path

from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.packaging.pack import ARCHIVE_NAME, default_destination, pack
from yarn_bootstrap.protocol.commands import Output

SETTINGS = Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = f"yarn-app/{ARCHIVE_NAME}, or ./{ARCHIVE_NAME} where there is no yarn-app folder"
    parser.add_argument("dest", metavar="DEST", nargs="?", help=f"a .tar.gz file or a folder (default: {default})")
    parser.add_argument("--force", action="store_true", help="replace DEST even if `pack` did not write it")


def run(args: argparse.Namespace) -> int:
    if args.dest is not None and (not args.dest or "://" in args.dest):
        raise UsageError(f"DEST must be a local path, not {args.dest!r}; `submit --env DEST` uploads it")
    dest = Path(args.dest or default_destination())
    if dest.is_dir():
        dest /= ARCHIVE_NAME
    pack(dest, args.force)
    size = dest.stat().st_size
    emit(args, {"archive": str(dest.absolute()), "bytes": size}, f"wrote {dest} ({size / 1e6:,.0f} MB)")
    return 0
