"""Other projects' stacks under fake=True, against the same code with data where that can run."""

import hashlib

import pytest

MARKED = """
    pytestmark = pytest.mark.gpu_budget(fake=bool(knob("FAKE", 1)), leaks=None)
"""
MODELS = f"""{MARKED}
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

    TOKENS = torch.arange(3, 259).view(2, 128)

    def make(kind="llama", dtype=torch.float32, attention="sdpa", **options):
        config = AutoConfig.for_model(
            kind, vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2, **options,
        )
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)

    def learn(model, **inputs):
        model.cuda()(TOKENS.cuda(), labels=TOKENS.cuda(), **inputs).loss.backward()
"""


def peaks(result):
    result.assert_outcomes(passed=len(result.tests) or 1)
    return {name: test.peak for name, test in result.tests.items()}


@pytest.fixture
def llama(predicting):
    """A real checkpoint in the folder `model`, with its tokenizer."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=256, intermediate_size=2048, num_hidden_layers=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(predicting.path / "model")
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "word": 3}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained(predicting.path / "model")


def test_transformers_peaks_are_those_with_data(predicting):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    predicting.write(f"""{MODELS}
    WAYS = [{{}}, dict(do_sample=True, top_p=0.9), dict(num_beams=2)]

    @pytest.mark.parametrize("options", WAYS)
    def test_generate(options):
        least = 0 if knob("FAKE", 1) else 6  # With data, a sequence could end early.
        model, tokens = make().cuda(), TOKENS.cuda()
        text = model.generate(tokens, max_new_tokens=6, min_new_tokens=least, **options)
        assert text.shape == (2, 134)

    def test_experts():
        learn(make("mixtral", num_local_experts=4))

    def test_trainer(tmp_path):
        rows = [{{"input_ids": row, "labels": row}} for row in TOKENS]
        arguments = TrainingArguments(
            tmp_path, max_steps=2, eval_strategy="steps", eval_steps=1, save_steps=1,
            load_best_model_at_end=True, save_total_limit=1, report_to=[],
        )
        score = lambda result: {{"right": (result[0].argmax(-1) == result[1]).mean()}}
        trainer = Trainer(make(), arguments, None, rows, rows, compute_metrics=score)
        trainer.train()
        assert (str(trainer.evaluate()["eval_right"]) == "nan") == knob("FAKE", 1)
    """)
    fake, real = predicting.check(), predicting.check(FAKE=0)
    assert peaks(fake) == peaks(real)
    assert "assumed to spread the tokens evenly" in fake.text


def test_a_lora_fine_tune_has_its_peak_and_spares_the_real_runs_checkpoints(predicting, llama):
    pytest.importorskip("trl")
    pytest.importorskip("peft")
    predicting.write(f"""{MARKED}
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    def test_it():
        texts = Dataset.from_list([{{"text": "word " * 63}}] * 2)
        arguments = SFTConfig(
            "output", max_steps=int(knob("STEPS", 2)), eval_strategy="epoch", save_steps=1,
            save_total_limit=1, report_to=[],
        )
        trainer = SFTTrainer("model", arguments, None, texts, texts, peft_config=LoraConfig())
        trainer.train()
        trainer.save_model()
    """)

    def saved():
        files = [path for path in (predicting.path / "output").rglob("*") if path.is_file()]
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    real, before = predicting.check(FAKE=0), saved()
    assert peaks(predicting.check(STEPS=3)) == peaks(real)
    assert saved() == before and len(before) > 5


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_training_has_the_peak_that_it_has_with_data(predicting, llama, bits):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    predicting.write(f"""{MODELS}
    from bitsandbytes.optim import AdamW8bit
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig

    def test_it():
        quantization = BitsAndBytesConfig(load_in_{bits}bit=True, llm_int8_threshold=0.0)
        model = AutoModelForCausalLM.from_pretrained("model", quantization_config=quantization)
        model = get_peft_model(model, LoraConfig(r=32))
        optimizer = AdamW8bit([p for p in model.parameters() if p.requires_grad])
        for _ in range(2):
            model(TOKENS.cuda(), labels=TOKENS.cuda()).loss.backward()
            optimizer.step()
        assert {{state["state1"].dtype for state in optimizer.state.values()}} == {{torch.uint8}}
    """)
    assert peaks(predicting.check()) == peaks(predicting.check(FAKE=0))


def test_flash_attention_2_needs_what_torchs_flash_attention_does(predicting):
    pytest.importorskip("transformers")
    predicting.write(f"""{MODELS}
    def test_it():
        learn(make(dtype=torch.bfloat16, attention=os.environ["ATTENTION"]))

    def test_padded():
        mask = (torch.arange(128) < torch.tensor([[128], [100]])).long().cuda()
        learn(make(dtype=torch.bfloat16, attention=os.environ["ATTENTION"]), attention_mask=mask)
    """)
    fake = predicting.check(ATTENTION="flash_attention_2")
    real = peaks(predicting.check(ATTENTION="sdpa", FAKE=0))
    assert peaks(fake)["test_it"] == pytest.approx(real["test_it"], rel=0.002)
    assert peaks(fake)["test_padded"] == pytest.approx(real["test_it"], rel=0.02)
    assert "flash_attn, for which torch's flash attention stands in" in fake.text


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_writes_out_its_scores_only_if_it_is_not_compiled(predicting):
    predicting.write(f"""{MARKED}
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    @pytest.mark.parametrize("kind", ["compiled", "eager", "sdpa"])
    def test_it(kind):
        shape = (1, 8, 8192, 64)
        parts = [torch.randn(shape).half().cuda().requires_grad_() for _ in "qkv"]
        causal = lambda batch, head, row, column: row >= column
        if kind == "sdpa":
            result = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        else:
            prepare = torch.compile if kind == "compiled" else lambda function: function
            mask = prepare(create_block_mask)(causal, None, None, 8192, 8192, device="cuda")
            result = prepare(flex_attention)(*parts, block_mask=mask)
        result.backward(torch.ones_like(result))
        assert all(part.grad.shape == shape for part in parts)
    """)
    found = peaks(predicting.check())
    # Three inputs, the result, and the gradient of each are 8 MiB; the scores are 2 GiB.
    assert 64 <= found["test_it[compiled]"] <= min(66, found["test_it[sdpa]"])
    assert found["test_it[eager]"] > 2048


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_has_the_peaks_that_it_had_on_an_h100(predicting):
    predicting.write(f"""{MARKED}
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    @pytest.mark.parametrize("attend", [torch.compile(flex_attention), flex_attention])
    def test_it(attend):
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 2048, 2048, "cuda")
        project = nn.Linear(1024, 3072).to("cuda", torch.bfloat16)
        for _ in range(2):
            parts = project(torch.randn(4, 2048, 1024, device="cuda", dtype=torch.bfloat16))
            heads = parts.view(4, 2048, 48, 64).transpose(1, 2).chunk(3, 1)
            attend(*heads, None, mask).sum().backward()
    """)
    found = peaks(predicting.check("--gpu-budget-gpu=H100"))
    assert list(found.values()) == pytest.approx([327.0, 6911.7], abs=1.5)


def test_a_triton_kernel_is_named_and_its_output_counts(predicting):
    pytest.importorskip("triton")
    predicting.write(f"""{MARKED}
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.language.extra.libdevice import tanh

    @triton.jit
    def scale(source, factors, target, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, tanh(tl.load(source + at)) * libdevice.expm1(tl.load(factors)))

    def test_it():
        source, factors = torch.randn(2**16, device="cuda"), torch.full((1,), 2.0, device="cuda")
        target = torch.zeros_like(source)
        scale[(4,)](source, factors, target, BLOCK=2**14)
        assert factors == 2
        if knob("FAKE", 1):
            assert str(target[0].item()) == "nan"
        else:
            torch.testing.assert_close(target.cpu(), source.cpu().tanh() * factors.cpu().expm1())
    """)
    fake = predicting.check()
    assert peaks(fake) == peaks(predicting.check(FAKE=0))
    assert "the Triton kernel scale" in fake.text
    time = fake.tests["test_it"].measurements[0]["gpu_time"]
    assert (time["not_derived"], time["most_s"]) == (["the Triton kernel scale"], None)
