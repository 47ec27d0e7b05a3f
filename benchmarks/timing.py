"""Side-by-side timing, peak memory and tables, for every benchmark."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from torchnorm._core import backends

CPU = torch.device("cpu")


def default_device() -> torch.device:
    return torch.device("cuda") if torch.cuda.is_available() else CPU


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else 'CPU'}, {backends.instruction_sets[0]}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def pin_allocator(warm: bool = False) -> None:
    """Stops glibc from trimming its heap, which can make torch 0.3x as fast as itself.

    As by default, a tensor above 32 MB is then fresh memory and pays for its page faults. With
    `warm`, every tensor reuses memory, as under a caching allocator.
    """
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, -1)
    mallopt(mmap_threshold, 32 << 20)
    if warm:
        mallopt(mmap_max, 0)


def _time(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize()
    return (time.perf_counter() - start) / repeats


def race(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device = CPU,
    seconds: float = 0.3,
    rounds: int = 5,
    repeats: int | None = None,
) -> dict[str, float]:
    """The median seconds per call. The contenders take turns, for at least `rounds` rounds and
    `seconds` in all, so that a change in the machine's speed reaches all of them alike."""
    for run in contenders.values():
        run()
    # Without `repeats` a turn lasts about 2 ms, which hides the clock and, on a GPU,
    # the synchronisation.
    calls = {
        name: repeats or 1 + int(2e-3 / _time(run, 1, device)) for name, run in contenders.items()
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, done = time.perf_counter() + seconds, 0
    while done < rounds or time.perf_counter() < deadline:
        for name in list(contenders)[:: -1 if done % 2 else 1]:
            times[name].append(_time(contenders[name], calls[name], device))
        done += 1
    return {name: statistics.median(values) for name, values in times.items()}


def captured(run: Callable[[], object], calls: int) -> Callable[[], object]:
    """Replays `calls` calls as a CUDA graph, which leaves the host's time out."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        graph.capture_begin()  # torch.cuda.graph would also run the garbage collector
        for _ in range(calls):
            run()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, by a copy too large for the caches."""
    source = torch.rand(1 << (28 if device.type == "cuda" else 26), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / race({"copy": lambda: target.copy_(source)}, device)["copy"]


def peak_bytes(run: Callable[[], object], device: torch.device = CPU) -> int:
    """The most tensor memory that `run` holds at once, beyond what was held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = profile.kineto_results.events()  # type: ignore[union-attr]
    held = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, with aligned columns."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) + " |")
