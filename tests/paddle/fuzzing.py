"""Gives the parsers damaged files. Each must load, or be refused in one line, within a second and the memory cap."""

import json
import random
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import distinfer
from distinfer.models.loading import load_program
from distinfer.models.paddle.schema import ProgramMessage
from distinfer.models.paddle.shape_ranges import read_shape_ranges
from distinfer.program.rings import format_rings, read_rings
from tests.paddle.recorded import recorded

MOST_BYTES = 1 << 30
NUMBERS = [0, 1, -1, 2, -2, 3, 7, 100, -100, 1 << 20, 2**31 - 1, -(2**31)]
VALUES = [*NUMBERS, 2**63 - 1, 10**30, 0.5, 1e300, "", "x", None, True, [], {}, [[]]]
RANGES = b'shape_range_info {\n name: "x"\n min_shape: 1\n max_shape: 4\n opt_shape: 2\n}\n'
RINGS = format_rings({0: (0, 1), 1: (2, 3), 20: (0, 2), 21: (1, 3)}).encode()


def damaged_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        end = start + chance.choice([0, 1, 1, 4, 8, len(data)])
        data[start:end] = chance.choice([b"", chance.randbytes(1), b"\xff" * 8, b"9" * 12, data[start:end] * 2])
    return bytes(data)


def places_in_json(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places_in_json(holder[key])


def damaged_json(data, chance):
    places = list(places_in_json(document := json.loads(data)))
    numbers = [(holder, key) for holder, key in places if type(holder[key]) is int]
    holder, key = chance.choice(chance.choice([places, numbers]))
    holder[key] = chance.choice(VALUES)
    return json.dumps(document).encode()


def fields_in(message):
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from fields_in(inner)
        yield message, field


def damaged_message(data, chance):
    """Still valid protobuf, so that the damage reaches the lowerings."""
    fields = list(fields_in(program := ProgramMessage.FromString(data)))
    numbers = [pair for pair in fields if pair[1].name in ("int", "ints", "long", "longs", "float", "dims", "block")]
    for message, field in (
        chance.choice(chance.choice([fields, numbers, numbers])) for _ in range(chance.randint(1, 2))
    ):
        if field.message_type or field.type in (field.TYPE_STRING, field.TYPE_BOOL):
            message.ClearField(field.name)
        elif not field.is_repeated:
            setattr(message, field.name, chance.choice(NUMBERS))
        else:
            start = chance.randrange(len(values := getattr(message, field.name)) + 1)
            values[start : start + chance.choice([0, 1, 1, 1])] = [chance.choice(NUMBERS)]
    return program.SerializeToString()


def attempt(seed, path, cases):
    """Returns what is damaged, and the call that reads it."""
    chance = random.Random(seed)
    release, kind = chance.choice([2, 3]), chance.choice(["bytes", *["fields"] * 4, "parameters", "rings", "ranges"])
    case = chance.choice(cases[release])
    if kind in ("rings", "ranges"):
        path.write_bytes(damaged_bytes(RINGS if kind == "rings" else RANGES, chance))
        return kind, lambda: read_rings(path, 4) if kind == "rings" else read_shape_ranges(path)
    if kind == "parameters":
        return kind, lambda: load_program(case.program, damaged_bytes(case.params, chance))
    damage = damaged_bytes if kind == "bytes" else damaged_message if release == 2 else damaged_json
    return f"program {kind}", lambda: load_program(damage(case.program, chance), case.params)


def main(folder, rounds, first=0):
    cases = {release: list(recorded(release).values()) for release in (2, 3)}
    load_program(cases[2][0].program, cases[2][0].params)  # imports are not timed
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    outcomes, slowest = Counter(), 0
    for seed in range(int(first), int(first) + int(rounds)):
        kind, read = attempt(seed, Path(folder) / "file", cases)
        Path(folder, "seed").write_text(str(seed))  # which outlives a crash
        start, message = time.process_time(), ""
        try:
            read()
        except distinfer.Refused as refusal:
            message = str(refusal)
        slowest = max(slowest, time.process_time() - start)
        assert slowest < 1
        assert "\n" not in message, message
        assert "Memory" not in message, message
        outcomes[kind, "refused" if message else "loaded"] += 1
    print(sorted(outcomes.items()), f"slowest: {slowest:.3f} s")
    assert len({kind for kind, outcome in outcomes if outcome == "refused"}) == 5


if __name__ == "__main__":
    main(*sys.argv[1:])
