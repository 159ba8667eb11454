"""Times contestants in turn, so that a machine's slow minute hurts all of them alike."""

import statistics
import threading
import time
from dataclasses import dataclass, field

import psutil
import torch


@dataclass
class Outcome:
    times: list = field(default_factory=list)
    peak_mb: float = 0.0
    answer: object = None

    @property
    def seconds(self):
        return statistics.median(self.times)

    def ratio(self, other):
        """The median over rounds of this contestant's time over the other's."""
        return statistics.median(a / b for a, b in zip(self.times, other.times, strict=True))


def race(contestants, rounds):
    outcomes = {name: Outcome() for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            outcome = outcomes[name]
            with _Memory() as memory:
                start = time.perf_counter()
                outcome.answer = run()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                outcome.times.append(time.perf_counter() - start)
            outcome.peak_mb = max(outcome.peak_mb, memory.peak / 2**20)
    return outcomes


def show(title, outcomes):
    """The first contestant is ours."""
    ours = next(iter(outcomes.values()))
    print(f"\n{title}")
    for name, outcome in outcomes.items():
        print(f"  {name:52} {outcome.seconds:8.3f} s {outcome.ratio(ours):7.2f}x {outcome.peak_mb:7.0f} MB", flush=True)


class _Memory:
    """The most resident memory above the start, with what child processes do not share."""

    def __enter__(self):
        self.process, self.done, self.peak = psutil.Process(), threading.Event(), 0
        self.start = self.process.memory_info().rss
        self.thread = threading.Thread(target=self._watch)
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.done.set()
        self.thread.join()

    def _watch(self):
        children, polls = 0, 0
        while not self.done.wait(0.02):
            if (polls := polls + 1) % 100 == 0:  # costly, so seldom
                try:
                    children = sum(child.memory_full_info().uss for child in self.process.children(recursive=True))
                except psutil.Error:
                    continue
            self.peak = max(self.peak, self.process.memory_info().rss - self.start + children)
