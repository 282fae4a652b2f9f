"""What `import flexgrad` adds to `import torch`, in fresh processes that find compiled bytecode."""

import argparse
import os
import statistics
import subprocess
import sys

SCRIPT = """
from time import perf_counter

start = perf_counter()
import torch
middle = perf_counter()
import flexgrad
print(middle - start, perf_counter() - middle)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    runs = parser.parse_args().runs
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def measure() -> list[float]:
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
        return [1000 * float(seconds) for seconds in printed.split()]

    measure()  # This one writes the bytecode.
    samples = zip(*(measure() for _ in range(runs)), strict=True)
    for name, times in zip(("torch", "flexgrad adds"), samples, strict=True):
        print(f"{name}: {statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})")


if __name__ == "__main__":
    main()
