"""Interleaved timing, so that a noisy machine slows every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def race(contenders: Mapping[str, Callable[[], object]], seconds: float = 2.0) -> dict[str, float]:
    """Return each contender's median seconds per call, over alternating rounds."""

    def clock(run: Callable[[], object], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    def burst(run: Callable[[], object]) -> int:
        run()
        return max(1, int(5e-3 / clock(run, 1)))

    # Short calls are timed in bursts of about 5 ms, after one that refills the caches.
    bursts = {name: burst(run) for name, run in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < 5 or time.perf_counter() < deadline:
        for name, run in contenders.items():
            if bursts[name] > 1:
                run()
            samples[name].append(clock(run, bursts[name]))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}
