"""What it costs to predict a fine-tune of 8 B parameters under fake=True.

    python benchmarks/fake_finetune.py    # 2 minutes

Needs trl, peft and bitsandbytes, Linux, and no network. The model is loaded from a safetensors
file of 15 GiB, which is sparse. It trains for three steps, evaluates, and saves a checkpoint and
the adapter. Exits with 1 unless the whole pytest process keeps within every limit.
"""

import json
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from harness import run_gate
from tabulate import tabulate
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SUITE = Path(__file__).with_name("fake_finetune_suite.py")
MOST_S, MOST_HOST_MIB, MOST_DISK_MIB = 60, 2048, 10
LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def write_model(folder):
    """A real checkpoint, all of whose weights are zero."""
    config = LlamaConfig(**LLAMA_3_8B, architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = LlamaForCausalLM(config).state_dict()
    entries, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in weights.items():
        start, end = end, end + 2 * weight.numel()
        entries[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    words = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "word": 3}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(folder, recipe):
    shutil.rmtree(folder / "output", ignore_errors=True)
    before_s = cpu_seconds()
    args = ("--gpu-budget", "--gpu-budget-device=cpu", "test_it.py")
    report = run_gate(folder, folder, *args, RECIPE=recipe, HF_HUB_OFFLINE=1, OMP_NUM_THREADS=1)
    (test,) = report["tests"]
    if test["outcome"] != "passed":
        sys.exit(f"{recipe} failed: {json.dumps(test)[:2000]}")
    used = json.loads((folder / "beyond_imports.json").read_text())
    files = [path for path in (folder / "output").rglob("*") if path.is_file()]
    return {
        "recipe": recipe,
        "predicted MiB": test["measurements"][0]["memory"]["peak_allocated_bytes"] / 2**20,
        "s": report["seconds"],
        "CPU s": cpu_seconds() - before_s,
        "s after imports": used["s"],
        "host MiB": used["bytes"] / 2**20,
        "disk MiB": sum(path.stat().st_size for path in files) / 2**20,
    }


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(SUITE, folder / "test_it.py")
        write_model(folder / "model")
        rows = [measure(folder, recipe) for recipe in ("lora", "qlora")]
    print(tabulate(rows, "keys", floatfmt=",.1f"))
    limits = {"s": MOST_S, "host MiB": MOST_HOST_MIB, "disk MiB": MOST_DISK_MIB}
    return int(any(row[name] >= limit for row in rows for name, limit in limits.items()))


if __name__ == "__main__":
    sys.exit(main())
