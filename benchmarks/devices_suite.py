"""Libraries that choose the device for themselves, used as their own docs show."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.gpu_budget
SIZES = {"vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 4, "intermediate_size": 512}
ROWS = [{"input_ids": torch.arange(128), "labels": torch.arange(128)}] * 16


@pytest.fixture(autouse=True)
def own_accelerator():
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def mlp():
    return nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Dropout(), nn.Linear(2048, 256))


@pytest.mark.parametrize("option", ["do_train", "bf16", "fp16", "gradient_checkpointing"])
def test_trainer(tmp_path, option):
    arguments = hf.TrainingArguments(tmp_path, max_steps=2, report_to=[], **{option: True})
    hf.Trainer(llama(), arguments, train_dataset=ROWS).train()


def test_device_map(tmp_path):
    llama().save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    tokens = torch.arange(512, device=model.device).view(4, 128)
    model(tokens, labels=tokens).loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mixture_of_experts(dtype):
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_local_experts=4)).to("cuda", dtype)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(512).view(4, -1).cuda()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()


@pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])
def test_accelerate(precision):
    from accelerate import Accelerator

    accelerator, model = Accelerator(mixed_precision=precision), mlp()
    parts = model, torch.optim.AdamW(model.parameters()), DataLoader(torch.ones(4096, 256), 2048)
    model, optimizer, loader = accelerator.prepare(*parts)
    for batch in loader:
        accelerator.backward(model(batch).mean())
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_lightning(tmp_path, precision):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).float().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(default_root_dir=tmp_path, max_epochs=1, precision=precision)
    trainer.fit(Model(), DataLoader(torch.ones(4096, 256), 2048))


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "RMSprop", "NAdam"])
def test_capturable(kind):
    model = mlp().cuda()
    optimizer = getattr(torch.optim, kind)(model.parameters(), capturable=True)
    for _ in range(2):
        model(torch.ones(8, 256, device="cuda")).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit"])
def test_torchao(kind):
    from torchao import optim

    model = mlp().to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = getattr(optim, kind)(model.parameters())
    with torch.compiler.set_stance("force_eager"):  # Triton's kernels would allocate otherwise.
        for _ in range(2):
            model(model[0].weight.new_ones(8, 256)).sum().backward()
            optimizer.step()
