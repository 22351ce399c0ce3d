"""Timing functions, and the rows of the table that every benchmark prints."""

import statistics
import time
from collections.abc import Callable


def measure_seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def measure_interleaved(round_count: int, *measurements: Callable[[], float]) -> list[float]:
    """Return each measurement's median.

    They alternate, so that background load affects all of them equally.
    """
    return compute_medians([[measure() for measure in measurements] for _ in range(round_count)])


def compute_medians(rounds: list[list[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def print_row(case: str, measured: str, target: str, is_met: bool | None) -> None:
    result = "not compared" if is_met is None else "met" if is_met else "MISSED"
    print(f"| {case} | {measured} | {target} | {result} |", flush=True)


def print_speedup(
    case: str, actual_seconds: float, baseline_name: str, baseline_seconds: float, target: float
) -> None:
    speedup = baseline_seconds / actual_seconds
    times = f"{actual_seconds * 1000:,.0f} ms; {baseline_name} {baseline_seconds * 1000:,.0f} ms"
    print_row(case, f"{times}: {speedup:.1f}x", f"{target:g}x", speedup >= target)


def print_upper_bound(case: str, value: float, limit: float, unit: str) -> None:
    print_row(
        case,
        f"{value:,.3g} {unit}" if value < 100 else f"{value:,.0f} {unit}",
        f"at most {limit:,g} {unit}",
        value <= limit,
    )
