"""Third-party training code under a budget: the marker is all that it takes.

Needs the `huggingface` extra, and downloads the model (about 350 MB) on first use.
"""

import random

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

MODEL = "distilbert/distilgpt2"
STEPS = 4
BATCH_SIZE = 8
TOKENS = 64


def market_reports(count: int) -> str:
    choose = random.Random(0).choice
    return " ".join(
        f"{choose(['Copper', 'Wheat', 'Crude oil', 'Gold', 'The yen'])} "
        f"{choose(['rose', 'fell', 'held steady'])} on {choose(['light', 'heavy'])} volume "
        f"{choose(['at the open', 'before noon', 'into the close'])}."
        for _ in range(count)
    )


@pytest.mark.gpu_budget(mb=1750)
def test_distilgpt2(gpubudget_device, batch_scale, tmp_path):
    batch_size = max(1, round(BATCH_SIZE * batch_scale))
    rows = STEPS * batch_size
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    encoded = tokenizer.encode(market_reports(TOKENS * rows), verbose=False)
    blocks = [encoded[row * TOKENS : (row + 1) * TOKENS] for row in range(rows)]
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
        args=transformers.TrainingArguments(
            output_dir=str(tmp_path),
            max_steps=STEPS,
            per_device_train_batch_size=batch_size,
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            use_cpu=gpubudget_device.type == "cpu",
        ),
    )

    trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
