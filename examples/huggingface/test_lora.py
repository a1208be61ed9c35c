"""Will a LoRA fine-tune of Llama 3 8B fit a 24 GB card? No GPU, weights or network are needed.

Needs the `huggingface` extra. With the files at hand, give `SFTTrainer` the model's name instead.
"""

import pytest
import torch

datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")
trl = pytest.importorskip("trl")

LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
STEPS = 3
BATCH_SIZE = 2
TOKENS = 2048


def any_tokenizer():
    """The rows are tokens already, and only their length matters."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0}, "</s>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")


@pytest.mark.gpu_budget(mb="21 GiB", gpu="RTX 4090", fake=True)
def test_lora(batch_scale, tmp_path):
    batch_size = max(1, round(BATCH_SIZE * batch_scale))
    rows = [{"input_ids": list(range(1, TOKENS + 1))}] * STEPS * batch_size
    config = transformers.LlamaConfig(**LLAMA_3_8B)
    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=any_tokenizer(),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
        args=trl.SFTConfig(
            output_dir=str(tmp_path),
            max_steps=STEPS,
            max_length=TOKENS,
            per_device_train_batch_size=batch_size,
            report_to="none",
            disable_tqdm=True,
        ),
    )

    trainer.train()

    assert trainer.state.global_step == STEPS
    assert (tmp_path / f"checkpoint-{STEPS}" / "adapter_model.safetensors").exists()
