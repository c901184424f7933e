"""Timing in interleaved rounds, so that a temporary slowdown of the machine affects every variant."""

import statistics
import time

ROUND_COUNT = 3


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_interleaved(**variants):
    seconds = {name: [] for name in variants}
    for _ in range(ROUND_COUNT):
        for name, function in variants.items():
            seconds[name].append(measure_seconds(function))
    return seconds


def format_median_and_range(values, unit):
    return f"{statistics.median(values):.3g}{unit} ({min(values):.3g} to {max(values):.3g})"


def print_ratio(title, numerators, denominators):
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    print(
        f"| {title} | {format_median_and_range(numerators, ' s')} | {format_median_and_range(denominators, ' s')} | "
        f"{format_median_and_range(ratios, 'x')} |",
        flush=True,
    )
