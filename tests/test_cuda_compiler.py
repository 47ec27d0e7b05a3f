"""What the compilers make of the kernels. All but the detector's test need `pytest -m nvcc`.

They read the PTX of a build for no GPU in particular, and reuse that build if `pip install` has
left it in build/native.
"""

import concurrent.futures
import importlib.metadata
import os
import re
import subprocess

import pytest

from csrc import build

NVCC = build.find_nvcc()
# Each machine code is made from the PTX that a default build would hand to that GPU's driver.
GPUS = {
    "sm_75": "sm_75",
    "sm_80": "sm_80",
    "sm_86": "sm_80",
    "sm_90": "sm_90",
    "sm_100": "sm_90",
    "sm_120": "sm_90",
}


def tool(name):
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    return next(file.locate() for file in files if file.name == name)


def run(*command, cwd=None):
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result


def illegal_instructions(listing):
    """Those in nvdisasm's listing whose address takes a uniform register that their kernel never
    writes, or a descriptor that does not start on an even register. A GPU traps on them."""
    faults = []
    for kernel in re.split(r"^\.text\.", listing, flags=re.MULTILINE)[1:]:
        instructions = re.findall(r"/\*\w+\*/\s+(?:@\S+\s+)?([^;\n]*UR\d[^;\n]*);", kernel)
        written = set()
        for instruction in instructions:
            if target := re.match(r"(\S+) (?:U?P\w+, )?UR(\d+),", instruction):
                opcode, first = target[1], int(target[2])
                width = 4 if ".128" in opcode else 2 if re.search(r"\.64|WIDE|CS2", opcode) else 1
                written.update(range(first, first + width))
        for instruction in instructions:
            read = {int(n) for n in re.findall(r"UR(\d+)(?=[^\[]*\])", instruction)}
            descriptors = [int(n) for n in re.findall(r"desc\[UR(\d+)", instruction)]
            read.update(n + 1 for n in descriptors)
            if read - written or any(n % 2 for n in descriptors):
                faults.append(f"{kernel.partition(':')[0]}: {instruction.strip()}")
    return faults


@pytest.mark.parametrize(
    ("instruction", "legal"),
    [
        ("LDGSTS.E.BYPASS.128 [R5], desc[UR14][R2.64]", True),
        ("LDGSTS.E.BYPASS.128 [R5+UR4], desc[UR14][R2.64]", True),
        ("LDGSTS.E.BYPASS.128 [R5+UR0], desc[UR1][R2.64]", False),  # an L2 hint, miscompiled
        ("LDGSTS.E.BYPASS.128 [R5+UR0], desc[UR14][R2.64]", False),
        ("LDG.E R0, desc[UR4][R2.64]", False),
        ("LDG.E R0, desc[UR15][R2.64]", False),
    ],
)
def test_the_detector_of_illegal_instructions(instruction, legal):
    listing = f"""
.text.other:
        /*0000*/                   ULDC.64 UR0, c[0x0][0x208] ;
.text.kernel:
        /*0000*/                   ULDC.64 UR14, c[0x0][0x208] ;
        /*0010*/                   UMOV UR16, 0x400 ;
        /*0020*/                   S2UR UR4, SR_CgaCtaId ;
        /*0030*/              @!P0 {instruction} ;
"""
    assert illegal_instructions(listing) == ([] if legal else [f"kernel: {instruction}"])


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    """The files with kernels in them, for each architecture that PTX is shipped for."""
    if NVCC is None:
        pytest.skip("needs nvcc")
    library = build.cuda_library(NVCC, build.PORTABLE_ARCHITECTURES)
    path = build.build([library], build.CSRC.parent / "build" / "native")[library.name]
    folder = tmp_path_factory.mktemp("ptx")
    run(tool("cuobjdump"), "--extract-ptx", "all", path, cwd=folder)
    return {
        target: [file for file in folder.glob(f"*.{target}.ptx") if ".entry" in file.read_text()]
        for target in GPUS.values()
    }


def faults_of_machine_code(file, gpu):
    cubin = f"{file}.{gpu}.cubin"
    assemble = (NVCC, "-cubin", f"-arch={gpu}", "-fmad=false", "-Xptxas=-v")
    report = run(*assemble, file, "-o", cubin).stderr
    frames = re.findall(r"Function properties for (\S+)\s+(\d+ bytes stack frame.*)", report)
    listing = run(tool("nvdisasm"), "--print-code", "--no-dataflow", cubin).stdout
    assert frames and all(f"\n.text.{kernel}:" in listing for kernel, _ in frames)
    spills = [": ".join(frame) for frame in frames if re.search(r"\b[1-9]\d* bytes", frame[1])]
    return spills + illegal_instructions(listing)


@pytest.mark.nvcc
@pytest.mark.parametrize("gpu", GPUS)
def test_no_illegal_instruction_no_spills_and_no_local_memory(ptx, gpu):
    files = ptx[GPUS[gpu]]
    assert len(files) > len(build.ELEMENT_TYPES)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(faults_of_machine_code, files, [gpu] * len(files))
        faults = [fault for some in found for fault in some]
    assert not faults, "\n".join(faults)


@pytest.mark.nvcc
def test_accesses_are_16_bytes_wide_and_take_no_cache_hint(ptx):
    for target, files in ptx.items():
        entries = [entry for file in files for entry in file.read_text().split(".entry ")[1:]]
        kernels = [entry for entry in entries if "tile_kernel" in entry.partition("(")[0]]
        assert len(kernels) == 20
        fetch = r"ld\.global\.cg\.v4" if target == "sm_75" else r"cp\.async\.cg\.shared"
        for kernel in kernels:
            name = kernel.partition("(")[0]
            for access in (
                fetch,
                r"ld\.shared\.v(4\.[ubf]32|2\.[ubf]64)",
                r"st\.global(\.wb)?\.v4",
            ):
                assert re.search(access, kernel), (name, access)
            assert ("barrier.cluster" in kernel) == (target == "sm_90")
            assert "cache_hint" not in kernel, name
