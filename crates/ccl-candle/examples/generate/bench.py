"""Times decoding with tp 1 and tp 2, one compute thread a worker, and shows the workers' memory.

Usage: bench.py [PROGRAM [ARGUMENT...]], where PROGRAM is a built `generate`; by default cargo
builds it. Exits with 1 if tp 2 is under 1.6 times as fast, or if a worker's private memory is over
1.2 times its weights.
"""

import os
import re
import statistics
import subprocess
import sys

CARGO = "cargo run --quiet --release -p ccl-candle --example generate --"
ROUNDS = 5


def measure(program: list[str], tp: int) -> tuple[float, list[tuple[int, int]]]:
    """Tokens a second, and each worker's MiB of weights and of private memory."""
    options = f"--tp {tp} --tokens 64 --backend cpu --session process --memory --ids".split()
    env = {**os.environ, "RAYON_NUM_THREADS": "1"}
    done = subprocess.run(program + options, env=env, capture_output=True, text=True, check=False)
    speed = re.search(r"([\d.]+) tokens/s", done.stderr)
    if done.returncode != 0 or speed is None:
        sys.exit(done.stderr)
    memory = re.findall(r"(\d+) MiB of weights, (\d+) MiB private", done.stderr)
    return float(speed[1]), [(int(weights), int(private)) for weights, private in memory]


def main() -> int:
    program = sys.argv[1:] or CARGO.split()
    rounds = [{tp: measure(program, tp) for tp in (1, 2)} for _ in range(ROUNDS)]
    medians, lean = {}, True
    for tp, (_, memory) in rounds[-1].items():
        speeds = [results[tp][0] for results in rounds]
        medians[tp] = statistics.median(speeds)
        print(f"tp {tp}: {medians[tp]} tokens/s, from {min(speeds)} to {max(speeds)}")
        for rank, (weights, private) in enumerate(memory):
            print(f"  rank {rank}: {private} MiB private for {weights} MiB of weights")
            lean &= private <= 1.2 * weights
    gain = medians[2] / medians[1]
    print(f"tp 2 is {gain:.2f} times as fast")
    return 0 if gain >= 1.6 and lean else 1


if __name__ == "__main__":
    sys.exit(main())
