import random
from pathlib import Path

import pytest

import distinfer
from distinfer.program.rings import format_rings, read_rings
from distinfer.program.topology import Topology
from tests.support import data
from tests.support.jobs import FEATURES

CONFIGS = Path(__file__).parent.parent / "configs"
CLEAN = "[ring_id -> ranks]\n0,1,0\n7,1,2\n[rank -> ring_ids]\n0,0\n1,7,0\n2,7\n"
RINGS = {0: (1, 0), 7: (1, 2)}


def read(work, text, ranks=3):
    (work / "rings.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_rings(work / "rings.csv", ranks)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        "\n\n" + CLEAN.replace(",", " ,\t").replace("\n", "  \n \n"),
        CLEAN.replace("\n", ",,\n").replace("[ring_id -> ranks]", '"[ring_id -> ranks]"'),
        CLEAN.removeprefix("[ring_id -> ranks]\n").rstrip(),
    ],
    ids=["clean", "Windows", "spaces and blank lines", "spreadsheet", "no first heading"],
)
def test_file_as_people_save_it(work, text):
    assert read(work, text) == RINGS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1,7,0", "1,0", r"line 3: ring 7 holds rank 1, but \[rank -> ring_ids\] does not say so"),
        ("2,7\n", "2,7,0\n", r"line 7: rank 2 is in ring 0, but \[ring_id -> ranks\] does not say so"),
        ("2,7\n", "2,7,9\n", "line 7: rank 2 is in ring 9"),
        ("7,1,2", "7,1,2,3", "line 3: there is no rank 3; the job has the ranks 0 to 2"),
        ("7,1,2", "0,1,2", "line 3: ring 0 stands in line 2 already"),
        ("0,0\n", "0,0\n0,0\n", "line 6: rank 0 stands in line 5 already"),
        ("7,1,2", "7,1,2,1", "line 3: ring 7 lists a rank twice"),
        ("7,1,2", "7", "line 3: ring 7 has no rank"),
        ("7,1,2", "7,1,-2", "line 3: expected .* not '-2'"),
        ("7,1,2", "7;1;2", "line 3: expected .* between commas, not '7;1;2'"),
        ("ring_ids]", "rings]", r"line 4: expected .* not '\[rank -> rings\]'"),
    ],
)
def test_mistakes_are_refused_with_their_line(work, old, new, message):
    with pytest.raises(distinfer.Refused, match=message):
        read(work, CLEAN.replace(old, new))


def test_rank_in_no_ring_and_other_encodings(work):
    with pytest.raises(distinfer.Refused, match="rank 3 is in no ring"):
        read(work, CLEAN, 4)
    with pytest.raises(distinfer.Refused, match="not comma-separated text in UTF-8"):
        read(work, CLEAN.encode("utf-16"))


def test_damaged_files_are_read_or_refused(work):
    chance, refused = random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(CLEAN.encode())
        for _ in range(chance.randint(1, 3)):
            place = chance.randrange(len(damaged))
            damaged[place : place + chance.randint(0, 2)] = bytes([chance.choice(b'0129,\n\r" -\x00\xff')])
        try:
            rings = read(work, bytes(damaged))
            assert read(work, format_rings(rings)) == rings
        except distinfer.Refused:
            refused += 1
    assert 300 < refused < 500


@pytest.mark.parametrize(("name", "grid"), [("pipeline2", (2, 1)), ("tensor2", (1, 2)), ("pipeline2_tensor2", (2, 2))])
def test_examples_are_what_is_derived(name, grid):
    assert Topology.grid(*grid, CONFIGS / f"{name}.csv") == Topology.grid(*grid)


def test_plan_prints_rings_that_can_be_given_back(work, mlp):
    work.define(mlp, data.features(5), feed=FEATURES, parallel={"pipeline": 2, "tensor": 2})
    shown = work.run(command="plan").stdout
    assert read(work, shown[shown.index("[ring_id") :], 4) == {0: (0, 1), 1: (2, 3), 20: (0, 2), 21: (1, 3)}
    assert all(
        part in shown
        for part in ("1 of 4 ranks", "8 in flight", "all-reduce", "to rank 3 on ring 21", "of activations")
    )


def test_ring_file_must_suit_the_split(work, mlp):
    work.define(mlp, data.features(5), feed=FEATURES, parallel={"rings": "rings.csv"})
    (work / "rings.csv").write_text(CLEAN)
    with pytest.raises(distinfer.Refused, match="set 'pipeline' or 'tensor' too"):
        work.submit()
    with pytest.raises(distinfer.Refused, match="no ring is exactly the ranks 0, 1, 2"):
        work.submit("parallel.tensor=3")
