"""The emulator finds the faults that it is there to find."""

import shutil
from dataclasses import replace

import pytest

import torchnorm
from csrc import build
from tests import emulator
from tests.conftest import cpu_tensors_served_by
from tests.oracle import check, random

FAULTS = {
    "no barrier before the sums are added": (
        "block.h",
        "sync_block();  // all terms are in",
        "//",
        "two_pass",
    ),
    "a tail one element short": (
        "walk.h",
        "smaller(length - column, kWidth)",
        "smaller(length - column - 1, kWidth)",
        "two_pass",
    ),
    "too short a wait for the copies": ("ring.h", "(ahead - 1)", "(ahead)", "block"),
    "no cluster barrier": ("exchange.h", "sync_cluster();  // all parts", "//", "cluster"),
    "mail before the boxes are empty": ("kernels.h", "if (together) sync_grid();", "", "grid"),
    "a share taken before the last is read": (
        "finalise.h",
        "sync_block();  // the share has been read",
        "//",
        "two_pass",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    file, right, wrong, strategy = FAULTS[fault]
    source = (build.CSRC / "cuda" / file).read_text()
    assert source.count(right) == 1
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / file).write_text(source.replace(right, wrong))

    # Only float32's kernels are compiled again, with the spoilt header ahead of the real one.
    (unit,) = (unit for unit in emulator.units() if unit.name == "float")
    unit = replace(unit, command=(*unit.command, f"-iquote{tmp_path}", "-O0"))
    others = [
        shutil.copy(path, tmp_path)
        for path in emulator.library().parent.glob("emulator/*.o")
        if path.stem != "float"
    ]
    spoilt = build.build([build.cxx_library("spoilt", [unit], *others)], tmp_path)["spoilt"]

    def run(path):
        emulator.configure(path=path)
        with cpu_tensors_served_by(path), torchnorm.tuning.strategy(strategy):
            check(random((6, 40, 5, 7), "cpu", last=True))
            check(random((6, 39, 5, 7), "cpu", last=True))

    run(emulator.library())
    with pytest.raises((AssertionError, RuntimeError), match=r"values are off|emulator: "):
        run(spoilt)
