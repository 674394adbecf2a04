"""Generates SmolLM2's reference tokens with transformers' tensor parallelism, on three CPU ranks.

It downloads the model from the Hugging Face hub: `python tensor_parallel.py`.
"""

import json
import os
import tempfile
from pathlib import Path

import ccl
from harness import PATIENCE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE = Path(__file__).resolve().parents[2] / "ccl-candle/tests/reference/tokens.json"


def generate(comm: ccl.Communicator, folder: str, prompt: str, count: int) -> list[int]:
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.distributed import DistributedConfig

    torch.set_num_threads(1)
    dist.init_process_group("ccl", f"file://{folder}/store", rank=comm.rank, world_size=3)
    layout = DistributedConfig(tp_size=3, tp_plan="auto")
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, distributed_config=layout
    )
    weight = model.model.layers[0].mlp.down_proj.weight
    assert weight.to_local().numel() * 3 == weight.numel()
    assert weight.device_mesh.get_group().name() == "ccl"
    inputs = AutoTokenizer.from_pretrained(MODEL)(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    dist.destroy_process_group()
    return output[0, inputs.input_ids.shape[1] :].tolist()


if __name__ == "__main__":
    os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_DISABLE_PROGRESS_BARS="1")
    reference = json.loads(REFERENCE.read_text(encoding="utf-8"))["smol"]
    expected = [int(token) for token in reference["ids"].split()]
    with tempfile.TemporaryDirectory() as folder:
        arguments = [folder, reference["prompt"], len(expected)]
        tokens = ccl.spawn(generate, 3, arguments, backend="cpu", timeout=5 * PATIENCE)
    assert tokens == [expected] * 3, tokens
    print(f"ok     {len(expected)} tokens of {MODEL}, on each of 3 ranks")
