"""Compiles a generated CUDA kernel for the CPU."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

sources = set()  # all that have been asked for
_HEADER = Path(__file__).with_name("cuda_on_a_cpu.h").read_text()


@functools.cache
def compiled(source):
    sources.add(source)
    parameters, body = re.search(r"void run\((.*?)\) \{(.*)", source, re.DOTALL).groups()
    types = [parameter.rpartition(" ")[0].replace("__restrict__", "") for parameter in parameters.split(", ")]
    given = ", ".join(f"*({kind}*)arguments[{number}]" for number, kind in enumerate(types))
    program = [
        "#define HAS_SHUFFLES" if re.search("warp_sum|__shfl", body) else "",
        _HEADER,
        re.sub(r"#include <cuda_.*", "", source),
        f"static void call(void** arguments) {{ run({given}); }}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        # A misaligned load, which a GPU refuses, traps here too.
        checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        command = [
            "g++",
            "-std=c++17",
            "-shared",
            "-fPIC",
            "-fno-exceptions",
            "-nodefaultlibs",
            *checks,
            "-o",
            f"{folder}/k.so",
            "-x",
            "c++",
            "-",
            "-lm",
            "-lc",
        ]
        subprocess.run(command, input="\n".join(program), text=True, check=True)
        library = ctypes.CDLL(f"{folder}/k.so")

    def run(blocks, threads, values):
        assert len(values) == len(types)
        library.launch(blocks, threads, (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)))

    return run
