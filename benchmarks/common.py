"""What the benchmarks share: the table, the disk's sync time, and side-by-side timing."""

import gc
import os
import statistics
import tempfile
import time
from pathlib import Path


def row(work, measured, target="", is_met=None):
    verdict = {None: "", True: "  met", False: "  MISSED"}[is_met]
    print(f"{work:<52} {measured}{f'  [{target}]' if target else ''}{verdict}", flush=True)


def scratch():
    """On the disk of the checkout, since a temporary folder may be memory, where syncs are free."""
    parent = Path(__file__).parent.parent / "build"
    parent.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="bench-", dir=parent, ignore_cleanup_errors=True)


def sync_ms():
    """The median time to append 700 bytes and sync them."""
    times = []
    with scratch() as folder, Path(folder, "file").open("wb", buffering=0) as file:
        for _ in range(300):
            began = time.perf_counter()
            file.write(bytes(700))
            os.fsync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


async def side_by_side(contenders, rounds, warm_up=3):
    """Median seconds of each async callable. They take turns, so that noise hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, work in contenders.items():
            # After long work, a full collection could land in the same contender's every turn.
            if times[name] and times[name][-1] > 0.05:
                gc.collect()
            began = time.perf_counter()
            await work()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each[warm_up:]) for name, each in times.items()}


def best_of(count, work):
    times = []
    for _ in range(count):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
