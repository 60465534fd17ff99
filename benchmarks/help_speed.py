"""How long the command takes to print its help, against `import torch`. Each run is a new process."""

import argparse
import statistics
import subprocess
import sys
from functools import partial

from benchmarks.common import describe_machine, describe_ratio, time_interleaved

BASELINE = "import torch"
COMMANDS = {
    BASELINE: ["-c", BASELINE],
    "--help": ["-m", "lightning_robust", "--help"],
    "audit --help": ["-m", "lightning_robust", "audit", "--help"],
}


def run(arguments: list[str]) -> None:
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    runs = {name: partial(run, arguments) for name, arguments in COMMANDS.items()}
    time_interleaved(runs, 1)  # fills the caches of files and of bytecode
    seconds = time_interleaved(runs, rounds)
    print(describe_machine())
    for name, times in seconds.items():
        ratio = "" if name == BASELINE else f", {describe_ratio(times, seconds[BASELINE])} that of {BASELINE}"
        print(f"{name}: {statistics.median(times):.2f} s{ratio}")


if __name__ == "__main__":
    main()
