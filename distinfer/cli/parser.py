"""The commands and their arguments."""

import argparse

import distinfer

SHELLS = ("bash", "zsh", "fish")


class Parser(argparse.ArgumentParser):
    """Keeps what a shell needs to complete, which argparse holds in private."""

    def __init__(self, **settings: object) -> None:
        self.flags: dict[str, str] = {}  # each with its help
        self.words: tuple[str, ...] = ()  # what an argument may be, where that is no path
        self.commands: dict[str, Parser] = {}
        super().__init__(**settings)  # type: ignore[arg-type]

    def option(self, flag: str, purpose: str, **settings: object) -> None:
        self.flags[flag] = purpose
        self.add_argument(flag, help=purpose, **(settings or {"action": "store_true"}))  # type: ignore[arg-type]


def build_parser() -> Parser:
    parser = Parser(prog="distinfer", description=distinfer.__doc__)
    parser.option("--version", "show the version", action="version", version=f"distinfer {distinfer.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, has_json: bool = True) -> Parser:
        parser.commands[name] = added = subparsers.add_parser(name, help=purpose, description=purpose)
        if has_json:
            added.option("--json", "print the result as one JSON object")
        return added

    def job_command(name: str, purpose: str, has_overwrite: bool = True) -> Parser:
        added = command(name, purpose)
        added.add_argument("job", metavar="JOB", help="the job file")
        added.add_argument(
            "overrides", nargs="*", default=[], metavar="key.sub=value", help="replaces a key of the job file"
        )
        if has_overwrite:
            added.option("--overwrite", "drop the results that the output holds")
        return added

    init = command("init", "print a job file for a model and a dataset", has_json=False)
    init.add_argument("model", metavar="MODEL", help="a file, a folder or hf://owner/name")
    init.add_argument("input", metavar="INPUT", help="a file, a folder or a glob")
    init.option("--column", "a column to feed; repeat it for a pair or several features", action="append", default=[])
    init.option("--output", "the folder for the results", metavar="FOLDER")
    submit = job_command("submit", "run or resume a job")
    submit.option("--detach", "run it through the job API of Ray")
    submit.option("--retry-failed", "score the failed rows again")
    submit.option("--limit", "try it on the first N rows and show them; leave the output alone", type=int, metavar="N")
    job_command("plan", "show shards, passes, partitions, ranks and estimates; write no output")
    profile = job_command("profile", "time the steps, partitions and operators on a sample", has_overwrite=False)
    profile.option("--trace", "also write a trace for Chrome or Perfetto", metavar="FILE")
    status = command("status", "show the progress and failures of a job")
    status.add_argument("output", metavar="OUTPUT", help="the job's output folder")
    doctor = command("doctor", "show the devices, backends and libraries of each node, and what to install")
    doctor.option("--cluster", "the Ray cluster to look at too; default: RAY_ADDRESS", metavar="ADDRESS")
    command("schema", "print the JSON Schema of the job file, for editors", has_json=False)
    completion = command("completion", "print the script that completes these commands in a shell", has_json=False)
    completion.add_argument("shell", choices=SHELLS)
    completion.words = SHELLS
    return parser
