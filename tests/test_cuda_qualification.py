"""The qualification's record, and the manual's claim of what has run on a GPU."""

import json
import re
import shutil

from benchmarks import models, qualify


def test_the_manual_claims_a_gpu_run_only_for_the_sources_that_had_one():
    manual = (qualify.ROOT / "docs" / "cuda.md").read_text()
    qualified = re.search(r"Digest of the last sources to pass.*?`(none|[0-9a-f]{16})`", manual)[1]
    disclaims = "The kernels as they stand have not run on a GPU" in manual
    assert disclaims == (qualified != qualify.digest())


def test_the_digest_follows_the_cuda_kernels_sources_alone(tmp_path):
    shutil.copytree(qualify.ROOT / "csrc", tmp_path / "csrc")
    digests = [qualify.digest(tmp_path)]
    for name in ("cpu/simd.h", "cuda/device.h", "common/steps.h", "build.py"):
        with (tmp_path / "csrc" / name).open("a") as file:
            file.write("\n")
        digests.append(qualify.digest(tmp_path))
    assert digests[0] == digests[1] == qualify.digest() and len(set(digests)) == 4


def test_the_result_has_the_digest_and_every_verdict(tmp_path, monkeypatch):
    def stage(code):
        return lambda gpu, out: {"log": qualify.python(f"-c 'exit({code})'")}, 60

    monkeypatch.setattr(qualify, "STAGES", {"kernels": stage(1), "tests": stage(0)})
    assert qualify.main(["--out", str(tmp_path)]) == 1
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["digest"] == qualify.digest()
    assert result["passed"] == {"kernels": False, "tests": True}


def test_the_model_benchmark_takes_the_stages_arguments(tmp_path):
    for gpu in (False, True):
        command = qualify.models(gpu, tmp_path)["models"]
        assert models.parse(command[3:]).json == tmp_path / "models.json"
