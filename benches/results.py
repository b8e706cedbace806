"""Keeps every round's figures, under `work/broker/measure`."""

import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path

FILE = Path(__file__).with_name("results.json")

Trial = Callable[[int], dict[str, float]]
"""Does some work with that many messages, and returns its figures."""


class Results:
    def __init__(self, rounds: int, seconds: float, warm_up: float):
        self.rounds, self.seconds, self.warm_up = rounds, seconds, warm_up
        self.figures: dict[str, list[float]] = {}

    def add(self, name: str, **figures: float):
        print(name, *(f"{measure}={value:,.2f}" for measure, value in figures.items()), flush=True)
        for measure, value in figures.items():
            self.figures.setdefault(f"{name}/{measure}", []).append(float(f"{value:.4g}"))

    def median(self, name: str) -> float:
        return statistics.median(self.figures[name])

    def size(self, trial: Trial, warm_up: float, most: int) -> int:
        """Runs a trial for about `warm_up` seconds, and returns how many messages make one round."""
        messages, spent = min(most, 2000), 0.0
        while True:
            rate = trial(messages)["rate"]
            spent += messages / rate
            messages = min(most, max(1, int(rate * self.seconds)))
            if spent >= warm_up:
                return messages

    def alternate(self, trials: dict[str, Trial], most: int = 600_000, cold: bool = True):
        """Warms up, then lets the trials take turns. JVMs warm up for longer, unless they are no longer `cold`."""
        sizes = {
            name: self.size(trial, self.warm_up if cold and "/ours" not in name else 0.5, most)
            for name, trial in trials.items()
        }
        for _ in range(self.rounds):
            for name, trial in trials.items():
                # No broker should pay for writing back what another has left.
                os.sync()
                self.add(name, **trial(sizes[name]))

    def save(self, hardware: str) -> dict:
        """Replaces the saved figures that were measured again."""
        saved = json.loads(FILE.read_text()) if FILE.exists() else {}
        saved |= self.figures | {"hardware": hardware}
        lines = (f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in sorted(saved.items()))
        FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return saved
