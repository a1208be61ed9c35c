"""What fake=True assumes of other libraries. Run by card_assumptions.py."""

import os

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.gpu_budget(
    gpu="H100", fake=os.environ["FAKE"] == "1", leaks=None, rerun=False
)
BF16 = torch.bfloat16
SIZES = {"vocab_size": 32_000, "hidden_size": 2048, "intermediate_size": 5632}
SIZES |= {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 4}


def language_model(kind="llama", attention="sdpa", **sizes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    with torch.device("cuda"):
        build = transformers.AutoModelForCausalLM.from_config
        return build(config, dtype=BF16, attn_implementation=attention)


def train(model, optimizer=torch.optim.AdamW, shape=(2, 1024)):
    tokens = torch.randint(3, 32_000, shape, device="cuda")
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad])
    model.train()
    for _ in range(3):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("is_compiled", [True, False])
def test_flex_attention(is_compiled):
    attend = torch.compile(flex_attention) if is_compiled else flex_attention
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 2048, 2048, "cuda")
    project = nn.Linear(1024, 3072, device="cuda", dtype=BF16)
    for _ in range(2):
        parts = project(torch.randn(4, 2048, 1024, device="cuda", dtype=BF16))
        attend(
            *parts.view(4, 2048, 48, 64).transpose(1, 2).chunk(3, 1), None, mask
        ).sum().backward()


def test_flex_attention_in_transformers():
    train(language_model(attention="flex_attention"))


def test_experts():
    train(language_model("mixtral", intermediate_size=1408, num_local_experts=8))


def test_generate():
    tokens = torch.randint(3, 32_000, (16, 1024), device="cuda")
    language_model().generate(tokens, max_new_tokens=16, min_new_tokens=16)


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit"])
def test_quantized_optimizer(name):
    train(language_model(), getattr(pytest.importorskip("bitsandbytes").optim, name))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    config, folder = transformers.LlamaConfig(**SIZES), tmp_path_factory.mktemp("model")
    transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("bits", ["4", "4-double", "8"])
def test_quantized_layers(checkpoint, bits):
    peft = pytest.importorskip("peft")
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": BF16}
    options |= {f"load_in_{bits[0]}bit": True, "bnb_4bit_use_double_quant": "double" in bits}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint,
        dtype=BF16,
        device_map="cuda",
        quantization_config=transformers.BitsAndBytesConfig(**options),
    )
    train(peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")))


def test_lora_of_llama_3_8b(tmp_path):
    peft, trl, datasets, tokenizers = map(
        pytest.importorskip, ("peft", "trl", "datasets", "tokenizers")
    )
    sizes = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336}
    sizes |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0}, "</s>"))
    trl.SFTTrainer(
        language_model(**sizes),
        trl.SFTConfig(
            tmp_path, max_steps=3, max_length=2048, per_device_train_batch_size=2, report_to=[]
        ),
        train_dataset=datasets.Dataset.from_list([{"input_ids": list(range(1, 2049))}] * 6),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="</s>"
        ),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
    ).train()
