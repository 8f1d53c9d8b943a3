"""Timing rivals fairly on a machine whose speed drifts."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any


def take_turns(
    calls: Mapping[str, Callable[[], Any]], rounds: int = 5, turn: float = 0.05, wait: Callable[[], Any] = lambda: None
) -> dict[str, list[float]]:
    """For each call, its median seconds in each round. In a round, each runs for `turn` seconds, and at least once.

    A call is over when `wait` returns, which for a GPU is to synchronize it.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()  # compiling and filling caches is not timed
    wait()
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(turn / 2)  # the last one's threads spin for a while
            stamps = [time.perf_counter()]
            while stamps[-1] - stamps[0] <= turn:
                call()
                wait()
                stamps.append(time.perf_counter())
            medians[name].append(statistics.median(end - start for start, end in itertools.pairwise(stamps)))
    return medians
