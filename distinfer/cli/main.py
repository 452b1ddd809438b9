"""The `distinfer` command."""

import argparse
import gc
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

import distinfer
from distinfer.errors import DistinferError

_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="distinfer", description=distinfer.__doc__)
    parser.add_argument("--version", action="version", version=f"distinfer {distinfer.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in (
        ("submit", "run or resume a job"),
        ("plan", "show shards, passes, partitions, ranks and memory; write no output"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("job", metavar="JOB", help="the job file")
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key.sub=value", help="replaces a key of the job file"
        )
        command.add_argument("--overwrite", action="store_true", help="drop the results that the output holds")
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        if name == "submit":
            command.add_argument(
                "--detach", action="store_const", const="detach", dest="function", help="run it through Ray's job API"
            )
        command.set_defaults(function=name)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse cannot take overrides that follow an option.
    options, rest = parser.parse_known_args(arguments)
    if unknown := [argument for argument in rest if argument.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # at the usual threshold, a tenth of a small job goes on collecting while importing

    from distinfer.cli import render
    from distinfer.cli.progress import Progress

    try:
        # A step of the user's may print, and stdout is for the result.
        with Progress(sys.stderr) as progress, redirect_stdout(sys.stderr):
            result = getattr(distinfer, options.function)(
                options.job, [*options.overrides, *rest], overwrite=options.overwrite, observer=progress
            )
    except DistinferError as error:
        print(f"distinfer: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("distinfer: interrupted; submit again to resume", file=sys.stderr)
        return _INTERRUPTED
    describe = getattr(render, {"submit": "summary", "plan": "plan", "detach": "detached"}[options.function])
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    print(json.dumps(asdict(result)) if options.json else describe(result))
    return 0
