"""The program behind scripts/gpu-check."""

import sys
from pathlib import Path

import pytest

from distinfer.backends import devices


class Table:
    def __init__(self):
        self.rows = {}

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.rpartition("::test_")[2].replace("_", " ")
        outcome, seconds, facts = self.rows.get(name, ("passed", 0, ""))
        facts = ", ".join(f"{key} {value}" for key, value in report.user_properties) or facts
        self.rows[name] = (report.outcome if outcome == "passed" else outcome, seconds + report.duration, facts)

    def show(self):
        width = max(map(len, self.rows), default=0)
        for name, (outcome, seconds, facts) in self.rows.items():
            print(f"{name:<{width}}  {outcome:<7} {seconds:5.1f} s  {facts}".rstrip())


def main(arguments):
    if "--rehearse" in arguments:
        arguments.remove("--rehearse")
        heading, selection = "a stand-in, not a GPU", ["-k", "stand-in"]
    elif missing := devices.missing_gpu_libraries() + ([] if devices.count_gpus() else ["an NVIDIA GPU"]):
        print(f"nothing ran: this machine lacks {' and '.join(missing)}", file=sys.stderr)
        return 2
    else:
        from distinfer.backends import cuda
        from distinfer.backends.tensorrt import library

        heading, selection = f"{cuda.gpu_kind()}, {library.VERSION}", ["-m", "gpu"]
    table, files = Table(), sorted(map(str, Path(__file__).parent.glob("test_gpu*.py")))
    status = pytest.main(["-q", "--tb=short", *selection, *files, *arguments], plugins=[table])
    print(f"\n{heading}")
    table.show()
    return status or int(any(outcome != "passed" for outcome, _, _ in table.rows.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
