"""PyTorch's side of pytorch.rs: `server`, or `client PORT`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=120)


def connect(port: int) -> Any:
    return dist.TCPStore("127.0.0.1", port, 2, timeout=TIMEOUT)


def transcript(store: Any) -> list[object]:
    """What a server answers to every kind of request."""
    store.set("a", "1")
    store.append("a", "2")
    store.multi_set(["b", "c"], ["", "x"])
    seen = [store.add("a", 3), store.multi_get(["a", "b", "c"])]
    seen += [store.compare_set(k, old, "y") for k in "cd" for old in ["no", "", "x"]]
    seen += [store.delete_key("b"), store.delete_key("b"), store.check(["a", "b"])]
    store.queue_push("q", "first")
    store.queue_push("q", "second")
    seen += [store.queue_len("q"), store.check(["q"]), store.queue_pop("q")]
    seen += [store.queue_pop("q"), store.queue_len("q"), store.check(["q"])]
    try:
        store.wait(["absent"], timedelta(milliseconds=20))
    except dist.DistStoreError:
        seen.append("timed out")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda s: s.barrier("gate", 2), [store, connect(store.port)]))
    return [*seen, store.get("gate"), store.num_keys(), sorted(store.list_keys())]


theirs = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=TIMEOUT)
if sys.argv[1] == "server":
    print(theirs.port, flush=True)
    theirs.set("answer", theirs.get("question") + b"!")
    sys.stdin.read()
else:
    ours = connect(int(sys.argv[2]))
    got, expected = transcript(ours), transcript(connect(theirs.port))
    assert got == expected, (got, expected)
    dist.init_process_group("gloo", store=ours, rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    dist.barrier()
    dist.destroy_process_group()
