"""Writes tokens.json, the greedy tokens of transformers, and tiny/, a seeded Llama checkpoint.

The tiny model has what SmolLM2 lacks: an untied head, a head size of its own, llama3 rope scaling,
an index, and sizes that ranks do not divide. Needs `pip install torch transformers`.
"""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

HERE = Path(__file__).parent
TOKENS = 32


def save_tiny(folder: Path) -> None:
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=24,
        intermediate_size=41,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=8,
        max_position_embeddings=512,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=256,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="40KB")

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {byte: index for index, byte in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def greedy(source: str, prompt: str) -> dict[str, object]:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(
        **inputs,
        max_new_tokens=TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, inputs.input_ids.shape[1] :].tolist()
    best, second = torch.cat(output.logits).topk(2).values.T
    return {
        "prompt": prompt,
        "ids": " ".join(map(str, ids)),
        "text": tokenizer.decode(ids, skip_special_tokens=True),
        "least_logit_margin": round((best - second).min().item(), 4),
    }


def main() -> None:
    tiny, smol = HERE / "tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
    save_tiny(tiny)
    question = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    reference = {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}, f32",
        "smol_revision": Path(transformers.utils.cached_file(smol, "config.json")).parent.name,
        "smol": greedy(smol, question),
        "tiny": greedy(str(tiny), "All ranks reduce, and then each one knows. " * 7),
    }
    (HERE / "tokens.json").write_text(json.dumps(reference, indent=2) + "\n")


if __name__ == "__main__":
    main()
