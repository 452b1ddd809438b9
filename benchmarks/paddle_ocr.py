"""Rows a second of the OCR models, in distinfer and in paddle.inference with oneDNN, turn by turn on the same cores."""

import argparse
import os
import subprocess
from pathlib import Path

import distinfer
from benchmarks import paddle_timing

SHAPES = {"ppocr_v2_cls": [6, 3, 48, 192], "ppocr_v4_rec": [6, 3, 48, 320], "ppocr_v4_det": [1, 3, 640, 640]}


def in_paddle(python: str, folder: Path, threads: int, shape: list[int]) -> float:
    command = [python, paddle_timing.__file__, folder, *map(str, (threads, *shape))]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])


def in_distinfer(folder: Path, threads: int, shape: list[int]) -> float:
    predictor = distinfer.Predictor(folder, device="cpu", threads=threads)
    return paddle_timing.rows_a_second(lambda x: predictor.run({"x": x}), shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help=f"a folder with any of the folders {', '.join(SHAPES)}")
    parser.add_argument("pythons", nargs="+", help="the python of each environment that has paddlepaddle")
    parser.add_argument("--rounds", type=int, default=3, help="the best one counts")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    arguments = parser.parse_args()
    print("model", "threads", "distinfer", *arguments.pythons, sep="\t")
    for name, shape in SHAPES.items():
        for threads in arguments.threads if (folder := arguments.models / name).is_dir() else ():
            rounds = [
                [
                    in_distinfer(folder, threads, shape),
                    *(in_paddle(p, folder, threads, shape) for p in arguments.pythons),
                ]
                for _ in range(arguments.rounds)
            ]
            print(name, threads, *(f"{max(rates):.1f}" for rates in zip(*rounds, strict=True)), sep="\t", flush=True)


if __name__ == "__main__":
    main()
