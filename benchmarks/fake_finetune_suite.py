"""A LoRA fine-tune of Llama 3 8B through SFTTrainer, for benchmarks/fake_finetune.py."""

import json
import os
import resource
import time
from pathlib import Path

import psutil
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

STEPS, TOKENS = 3, 2048
#: Options of `from_pretrained`, and of the trainer.
RECIPES = {
    "lora": ({}, {}),
    "qlora": (
        {
            "attn_implementation": "flash_attention_2",
            "quantization_config": BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=torch.bfloat16,
            ),
        },
        {"optim": "paged_adamw_8bit"},
    ),
}
AFTER_IMPORTS_BYTES, AFTER_IMPORTS_S = psutil.Process().memory_info().rss, time.perf_counter()


@pytest.mark.gpu_budget(fake=True, gpu="H100")
def test_finetune():
    loading, training = RECIPES[os.environ["RECIPE"]]
    model = AutoModelForCausalLM.from_pretrained(
        "model", dtype=torch.bfloat16, device_map="auto", **loading
    )
    texts = Dataset.from_list([{"text": "word " * TOKENS}] * 2 * STEPS)
    arguments = SFTConfig(
        "output",
        max_steps=STEPS,
        max_length=TOKENS,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        eval_strategy="epoch",
        logging_steps=1,
        report_to=[],
        **training,
    )
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=texts,
        eval_dataset=texts.select(range(2)),
        processing_class=AutoTokenizer.from_pretrained("model"),
        peft_config=LoraConfig(r=16, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    assert trainer.state.global_step == STEPS
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    used = {"bytes": peak_bytes - AFTER_IMPORTS_BYTES, "s": time.perf_counter() - AFTER_IMPORTS_S}
    Path("beyond_imports.json").write_text(json.dumps(used))
