"""The public functions that no command covers, on a small and a large input, beside transformers or pandas.

python benchmarks/functions.py [--only generate sweep ...]

The table has the ratio of the two times beside the ratio of the two sizes. If the first is larger, the time grows
faster than the input. A peer runs in the same process, and the script fails if its answer differs.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

import torch
from engine_workloads import iterate_engine_workloads
from harness import print_table_header, print_table_row
from library_workloads import iterate_library_workloads

# A job is repeated until it reaches either limit, and its minimum time is reported.
MAX_TOTAL_SECONDS = 0.5
MAX_RUN_COUNT = 20
TOLERANCE = 2e-3


def time_jobs(jobs):
    """Return each job's minimum seconds and its answer. The jobs alternate, so that all see the same load."""
    seconds = [math.inf] * len(jobs)
    answers = [None] * len(jobs)
    deadline = time.perf_counter() + MAX_TOTAL_SECONDS * len(jobs)
    for _ in range(MAX_RUN_COUNT):
        for index, job in enumerate(jobs):
            start_time = time.perf_counter()
            answers[index] = job()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds[index] = min(seconds[index], time.perf_counter() - start_time)
        if time.perf_counter() > deadline:
            break
    return seconds, answers


def is_same_answer(answer, peer_answer):
    if isinstance(answer, torch.Tensor):
        return answer.shape == peer_answer.shape and (answer.cpu() - peer_answer.cpu()).abs().max() <= TOLERANCE
    return answer == peer_answer


def measure_workload(workload):
    """Print the row of `workload`, and return whether its answers equal the peer's."""
    seconds_by_size = []
    speedups = []
    has_same_answers = True
    for size in workload.sizes:
        jobs = workload.prepare_jobs(size)
        (seconds, *peer_seconds), (answer, *peer_answers) = time_jobs(jobs if workload.peer_name else [jobs])
        seconds_by_size.append(seconds)
        speedups += [f"{peer / seconds:.1f}x" for peer in peer_seconds]
        has_same_answers &= all(is_same_answer(answer, peer_answer) for peer_answer in peer_answers)
    small_size, large_size = workload.sizes
    small_seconds, large_seconds = seconds_by_size
    print_table_row(
        workload.name,
        f"{small_size:,}, {large_size:,} {workload.unit}",
        f"{small_seconds * 1000:,.1f}, {large_seconds * 1000:,.1f}",
        f"{large_seconds / small_seconds:.1f} for {large_size / small_size:.0f}",
        f"{workload.peer_name}: {', '.join(speedups)}" if speedups else "",
    )
    return has_same_answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names in the first column")
    arguments = parser.parse_args()
    print_table_header("Function", "Sizes", "Milliseconds", "Ratio of times, and of sizes", "Speed over the peer")
    failed_names = []
    with tempfile.TemporaryDirectory() as directory:
        for workload in [*iterate_engine_workloads(), *iterate_library_workloads(Path(directory))]:
            if any(part in workload.name for part in arguments.only) and not measure_workload(workload):
                failed_names.append(workload.name)
    if failed_names:
        sys.exit(f"The answers differ from the peer's: {'; '.join(failed_names)}.")


if __name__ == "__main__":
    main()
