"""What nvcc makes of the kernels. Takes minutes, so it runs with `pytest -m nvcc`."""

import concurrent.futures
import os
import re
import subprocess

import pytest

from csrc import build

NVCC = build.find_nvcc()
pytestmark = [pytest.mark.nvcc, pytest.mark.skipif(NVCC is None, reason="needs nvcc")]
# Each machine code is made from the PTX that a default build would hand to that GPU's driver.
GPUS = {
    "compute_75": ["sm_75"],
    "compute_80": ["sm_80", "sm_86"],
    "compute_90": ["sm_90", "sm_100", "sm_120"],
}


def in_parallel(commands):
    def run(command):
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(run, commands))


@pytest.fixture(scope="module", params=GPUS)
def ptx(request, tmp_path_factory):
    """The virtual architecture, and the PTX file of each unit."""
    folder = tmp_path_factory.mktemp(request.param)
    command = build.nvcc_command(NVCC, [request.param], "-ptx", "-Werror=all-warnings")
    units = [unit for unit in build.cuda_units(command) if unit.source.suffix == ".cu"]
    files = {unit.name: folder / f"{unit.name}.ptx" for unit in units}
    in_parallel([*unit.command, unit.source, "-o", files[unit.name]] for unit in units)
    return request.param, files


def test_no_register_spills_and_no_local_memory(ptx):
    architecture, files = ptx
    jobs = [(gpu, file) for gpu in GPUS[architecture] for file in files.values()]
    reports = in_parallel(
        [NVCC, "-cubin", f"-arch={gpu}", "-Xptxas=-v", file, "-o", f"{file}.{gpu}"]
        for gpu, file in jobs
    )
    faults = []
    for (gpu, _), report in zip(jobs, reports, strict=True):
        kernels = re.findall(r"Function properties for (\S+)\s+(\d+ bytes stack frame.*)", report)
        assert kernels
        faults += [
            (gpu, *kernel) for kernel in kernels if re.search(r"\b[1-9]\d* bytes", kernel[1])
        ]
    assert not faults, "\n".join(map(str, faults))


def test_accesses_are_16_bytes_wide(ptx):
    architecture, files = ptx
    for element in build.ELEMENT_TYPES:
        kernels = files[element].read_text().split(".entry ")[1:]
        assert len(kernels) == (2 if element == "double" else 12)
        fetch = r"ld\.global\.nc\.v4" if architecture == "compute_75" else r"cp\.async\.cg\.shared"
        for kernel in kernels:
            name = kernel.partition("(")[0]
            for access in (
                fetch,
                r"ld\.shared\.v(4\.[ubf]32|2\.[ubf]64)",
                r"st\.global(\.wb)?\.v4",
            ):
                assert re.search(access, kernel), (name, access)
            assert ("barrier.cluster" in kernel) == (architecture == "compute_90")
