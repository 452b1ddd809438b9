"""The `distinfer` command."""

import gc
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

from distinfer.cli.parser import build_parser
from distinfer.errors import DistinferError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    # argparse cannot take overrides that follow an option.
    options, rest = parser.parse_known_args(arguments)
    if unknown := [argument for argument in rest if argument.startswith("-") or "overrides" not in options]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if rest:
        options.overrides = [*options.overrides, *rest]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.command == "submit" and arguments is None:  # a caller's own process must not be forked
        from distinfer.fleet.supervisor import supervise

        supervise()
    gc.set_threshold(50_000)  # at the usual threshold, a tenth of a small job goes on collecting while importing

    from distinfer.cli import commands
    from distinfer.cli.progress import Progress

    try:
        # A step of the user's may print, and stdout is for the result.
        with Progress(sys.stderr) as progress, redirect_stdout(sys.stderr):
            result, describe = getattr(commands, options.command)(options, progress)
    except DistinferError as error:
        print(f"distinfer: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        advice = "; submit again to resume" if options.command == "submit" else ""
        print(f"distinfer: interrupted{advice}", file=sys.stderr)
        return _INTERRUPTED
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    print(json.dumps(asdict(result)) if getattr(options, "json", False) else describe(result))
    if arguments is None:
        gc.freeze()  # or Python would search all objects for cycles, several times, as it exits
    return 0
