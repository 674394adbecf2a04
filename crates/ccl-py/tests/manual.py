"""Runs each Python example of the README and docs/ as a program, on the CPU: `python manual.py`.

An example whose first line is a torchrun command runs as that many ranks, with the variables that
torchrun would set.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import ccl

ROOT = Path(__file__).resolve().parents[3]
EXAMPLE_TIMEOUT = 180
"""The seconds for which each rank of an example is waited for."""


def examples() -> Iterator[tuple[str, str]]:
    """Yields the place and the code of each example."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in re.finditer(r"^ *```python\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
            line = text.count("\n", 0, block.start()) + 1
            yield f"{page.relative_to(ROOT)}:{line}", block[1]


def torchrun_variables(rank: int, world_size: int, store: ccl.StoreServer) -> dict[str, str]:
    host, _, port = store.address.rpartition(":")
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def passes(code: str) -> bool:
    """Runs an example, and returns whether all its processes succeeded."""
    with ExitStack() as cleanup:
        script = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "example.py")
        script.write_text(code, encoding="utf-8")
        ranks: list[dict[str, str]] = [{}]
        if command := re.match(r"# torchrun --nproc-per-node (\d+)", code):
            store, world_size = ccl.StoreServer(), int(command[1])
            cleanup.callback(store.close)
            ranks = [torchrun_variables(rank, world_size, store) for rank in range(world_size)]
        processes = []
        for variables in ranks:
            env = os.environ | {"CCL_BACKEND": "cpu", "CUDA_VISIBLE_DEVICES": ""} | variables
            process = cleanup.enter_context(subprocess.Popen([sys.executable, script], env=env))
            cleanup.callback(process.kill)
            processes.append(process)
        return all(process.wait(EXAMPLE_TIMEOUT) == 0 for process in processes)


if __name__ == "__main__":
    outcomes = []
    for place, code in examples():
        outcomes.append(passes(code))
        print("ok    " if outcomes[-1] else "FAILED", place, flush=True)
    assert outcomes, "the manual has no Python example"
    sys.exit(0 if all(outcomes) else f"{outcomes.count(False)} examples failed")
