"""Tensors without data."""

import sys

import pytest
import torch

TRAINING = """
    @pytest.fixture
    def model():
        width = int(knob("WIDTH", 256))
        layer = lambda: nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        return nn.Sequential(nn.Embedding(1000, width), layer(), layer(), nn.Linear(width, 1000))

    @pytest.mark.gpu_budget(mb=knob("MB", 1000), fake=bool(knob("FAKE", 1)))
    def test_it(profiler, model):
        model.to(profiler.device)
        optimizer = torch.optim.AdamW(model.parameters())
        scaler, log = torch.amp.GradScaler("cpu", init_scale=2), []
        data = torch.utils.data.DataLoader(torch.randint(1000, (12, 32)), 4, shuffle=True)
        for tokens in profiler.steps(data):
            tokens = tokens.to(profiler.device)
            with torch.autocast("cpu"):
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            log.append(loss.item())
            print(f"{loss:.3f} {sum(log) / len(log):.3f}", loss)
        assert len(optimizer.state) == len(list(model.parameters()))
"""


def test_the_prediction_is_the_same_as_with_data(predicting):
    predicting.write(TRAINING)
    fake, real = (predicting.check(FAKE=n).tests["test_it"] for n in (1, 0))
    assert fake.outcome == real.outcome == "passed"
    assert fake.measurements[0]["memory"] == real.measurements[0]["memory"]
    assert (fake.measurements[0]["step_ms"], fake.measurements[0]["losses"]) == (None, [])


def test_a_model_that_is_larger_than_any_machine(predicting):
    predicting.write(TRAINING)
    result = predicting.check(WIDTH=2**17, MB=80_000)
    weights_mib = 2 * 12 * 2**34 * 4 / 2**20
    # With gradients, two moments and foreach's temporaries.
    assert result.tests["test_it"].peak == pytest.approx(5 * weights_mib, rel=0.01)
    assert result.ret == 1 and "does not fit the A100" in result.text
    predicting.run(WIDTH=2**17).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "code",
    [
        "if loss > 1: pass",
        "assert loss.item() < 5",
        "loss.detach().numpy()",
        "scores[scores > 0]",
        "scores.argmax(1).tolist()",
        "range(int(loss))",
        "scores.unique()",
        "scores.to_sparse()",
        "nn.utils.rnn.pack_padded_sequence(scores, scores.argmax(0) + 1)",
    ],
)
def test_code_that_depends_on_values_is_named(predicting, code):
    predicting.write(f"""
        @pytest.mark.gpu_budget(fake=True)
        def test_it():
            scores = nn.Linear(8, 8)(torch.randn(4, 8))
            loss = scores.sum()
            {code}
    """)
    result = predicting.check()
    result.assert_outcomes(failed=1)
    assert "fake=True gives tensors no values" in result.text
    assert f"at test_it.py:16: {code}" in result.text


def test_sequences_of_known_lengths_are_packed_as_with_data(predicting):
    predicting.write("""
        from torch.nn.utils import rnn

        def train():
            model, lengths = nn.GRU(256, 256, batch_first=True).cuda(), [9, 50, 31, 50]
            batch = torch.randn(4, 50, 256, device="cuda", requires_grad=True)
            packed = rnn.pack_padded_sequence(batch, lengths, True, enforce_sorted=False)
            padded, found = rnn.pad_packed_sequence(model(packed)[0])
            assert packed.data.shape == (140, 256) and found.tolist() == lengths
            assert packed.data.is_cuda and found.is_cpu and packed.batch_sizes.is_cpu
            padded.sum().backward()

        @pytest.mark.gpu_budget
        def test_real(): train()
        @pytest.mark.gpu_budget(fake=True)
        def test_fake(): train()
    """)
    result = predicting.check()
    result.assert_outcomes(passed=2)
    assert result.tests["test_fake"].peak == result.tests["test_real"].peak
    assert "warning" not in result.text


def test_an_extensions_operator_whose_size_depends_on_values_is_named(predicting):
    predicting.write("""
        @torch.library.custom_op("sample::positive", mutates_args=())
        def positive(x: torch.Tensor) -> torch.Tensor:
            return x[x > 0]

        positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))

        @pytest.mark.gpu_budget(fake=True)
        def test_it(): positive(torch.randn(8))
    """)
    assert "gives tensors no values, but sample::positive needs them" in predicting.check().text


def test_torchs_own_checks_and_step_sizes_need_no_values(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        def test_it():
            model = nn.Linear(8, 8)
            policy = torch.distributions.Categorical(logits=torch.compile(model)(torch.randn(4, 8)))
            policy.log_prob(policy.sample()).sum().backward()
            torch.optim.Adafactor(model.parameters()).step()
    """)
    predicting.check().assert_outcomes(passed=1)


def test_anomaly_mode_random_draws_and_rounding_have_the_peak_that_they_have_with_data(predicting):
    predicting.write("""
        from torch.distributions import Beta, Binomial, Gamma

        def learnt(x):
            step, zero = (nn.Parameter(x.new_full((1,), each)) for each in (0.1, 0))
            return torch._fake_quantize_learnable_per_tensor_affine(x, step, zero, 0, 255)

        WAYS = {
            "beta": lambda x: Beta(x, x).rsample(),
            "gamma": lambda x: Gamma(x, x).rsample(),
            "binomial": lambda x: x * Binomial(5, logits=x).sample(),
            "tensor": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255),
            "channel": lambda x: torch.fake_quantize_per_channel_affine(
                x, x.new_ones(256), x.new_zeros(256, dtype=torch.int32), 1, 0, 255
            ),
            "learnt": learnt,
        }

        @pytest.mark.parametrize("way", WAYS)
        @pytest.mark.parametrize("_", [
            pytest.param(0, marks=pytest.mark.gpu_budget),
            pytest.param(1, marks=pytest.mark.gpu_budget(fake=True)),
        ])
        def test_it(way, _):
            weights = torch.rand(2048, 256, device="cuda", requires_grad=True)
            with torch.autograd.set_detect_anomaly(True):
                WAYS[way](weights + 1).sum().backward()
    """)
    result = predicting.check()
    result.assert_outcomes(passed=12)
    peaks = [test.peak for test in result.tests.values()]
    assert peaks[:6] == peaks[6:] and len(set(peaks)) > 3


def test_shared_fixtures_and_other_tests_keep_their_data(predicting):
    predicting.write("""
        @pytest.fixture(scope="session")
        def shared():
            torch.manual_seed(0)
            return nn.Linear(1024, 1024)

        @pytest.mark.gpu_budget(fake=True)
        def test_fake(shared):
            optimizer = torch.optim.SGD(shared.parameters(), 0.1)
            for _ in range(2):
                optimizer.zero_grad()
                shared(torch.randn(4, 1024)).sum().backward()
                optimizer.step()

        def test_real(shared):
            torch.manual_seed(0)
            assert shared.weight.equal(nn.Linear(1024, 1024).weight)
    """)
    predicting.check().assert_outcomes(passed=2)


def test_the_largest_batch_of_a_large_model(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True, gpu="T4")
        def test_it(profiler):
            def build(size):
                return lambda: torch.randn(size, 2**28, device=profiler.device)
            assert profiler.largest_batch(build) == 14
    """)
    predicting.check().assert_outcomes(passed=1)


def test_a_storage_is_freed_and_regrown_as_fsdp_does(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        def test_it(profiler):
            weight = torch.empty(2**34, device=profiler.device)
            storage, view = weight.untyped_storage(), weight[8:]
            storage.resize_(0)
            assert view.untyped_storage().nbytes() == torch.cuda.memory_allocated() == 0
            storage.resize_(2**36)
            assert torch.cuda.memory_allocated() == 2**36
            view.mul_(2)
            torch.zeros(1, device=profiler.device).untyped_storage().resize_(2**40)
    """)
    test = predicting.check().tests["test_it"]
    assert test.outcome == "passed" and test.peak == pytest.approx(2**16 + 2**20)


def test_channels_stay_last(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=bool(knob("FAKE", 1)))
        def test_it(profiler):
            images = torch.randn(8, 16, 16, 32, device=profiler.device).permute(0, 3, 1, 2)
            model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.MaxPool2d(2))
            model.to(profiler.device)(images).permute(0, 2, 3, 1).view(-1, 32).sum().backward()
    """)
    fake, real = (predicting.check(FAKE=n).tests["test_it"] for n in (1, 0))
    assert fake.outcome == "passed" and fake.peak == real.peak


def test_a_product_is_summed_into_a_wider_tensor_as_trl_does(predicting):
    if "dtype_out" not in torch.ops.aten.addmm.overloads():
        pytest.skip("this torch has no out_dtype")
    predicting.write("""
        @pytest.mark.gpu_budget(fake=bool(knob("FAKE", 1)))
        def test_it():
            total, part = torch.ones(4, 4, device="cuda"), torch.full((4, 4), 3.0).cuda().bfloat16()
            torch.addmm(total, part, part, out_dtype=torch.float32, out=total)
            assert total.unique().tolist() == [37]
    """)
    for fake in (0, 1):
        predicting.check(FAKE=fake).assert_outcomes(passed=1)


LAYERS = """
    F = nn.functional

    def images(device):
        return torch.randn(4, 32, 32, 16, device=device, requires_grad=True).permute(0, 3, 1, 2)

    def experts(device):
        tokens = torch.randn(512, 64, device=device, requires_grad=True)
        weights = torch.randn(2, 64, 30, device=device)[..., :28].contiguous().requires_grad_()
        ends = torch.tensor([100, 512], dtype=torch.int32, device=device)
        return torch._grouped_mm(tokens, weights, offs=ends)

    CASES = {
        "padding": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        "shuffle": lambda x: F.pixel_shuffle(x, 2),
        "upsampling": lambda x: F.interpolate(x, scale_factor=2),
        "group_norm": lambda x: F.group_norm(x, 4),
        "layer_norm": lambda x: F.layer_norm(x, (32,)),
        "softmax": lambda x: x.softmax(1),
        "gate": lambda x: F.glu(x, 1),
        "slopes": lambda x: F.rrelu(x, training=True),
        "pooling": lambda x: F.adaptive_avg_pool2d(x, 8),
        "joining": lambda x: torch.cat([x, x.roll(1, 2)], 1),
        "transposed": lambda x: nn.ConvTranspose2d(16, 8, 3).to(x.device)(x),
    }
    if hasattr(nn.functional, "grouped_mm"):
        CASES["experts"] = lambda x: experts(x.device)

    @pytest.mark.gpu_budget(fake=bool(knob("FAKE", 1)))
    def test_it(profiler):
        for name, case in CASES.items():
            torch.cuda.reset_peak_memory_stats()
            result = case(images(profiler.device))
            result.flatten().square().sum().backward()
            print("\\nCASE", name, result.stride(), torch.cuda.max_memory_allocated())
"""


def test_layouts_and_peaks_are_those_with_data(predicting):
    predicting.write(LAYERS)
    fake, real = (predicting.check("-s", FAKE=n) for n in (1, 0))
    found = [[line for line in run.outlines if line.startswith("CASE")] for run in (fake, real)]
    assert fake.ret == real.ret == 0 and len(found[0]) >= 10
    assert found[0] == found[1]


def test_a_model_of_ones_own_routes_its_tokens_evenly(predicting):
    predicting.write("""
        class Experts(nn.ModuleList):
            def forward(self, tokens):
                chosen = tokens[:, :4].topk(2).indices
                return [layer(tokens[(chosen == n).any(1)]) for n, layer in enumerate(self)]

        @pytest.mark.gpu_budget(fake=True)
        def test_it():
            model = Experts(nn.Linear(8, 8) for _ in range(4)).cuda()
            assert [len(part) for part in model(torch.randn(64, 8).cuda())] == [32] * 4
    """)
    result = predicting.check()
    result.assert_outcomes(passed=1)
    assert "routing, assumed to spread the tokens evenly" in result.text


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_it_needs_no_share_of_a_limit_on_memory(predicting):
    predicting.write("""
        import psutil, resource

        @pytest.mark.gpu_budget(fake=True)
        def test_it():
            usual = resource.getrlimit(resource.RLIMIT_DATA)
            most = psutil.Process().memory_info().data + 2**30
            resource.setrlimit(resource.RLIMIT_DATA, (most, usual[1]))  # As `ulimit -d` does.
            try:
                torch.randn(2**33, device="cuda").mul_(2)
            finally:
                resource.setrlimit(resource.RLIMIT_DATA, usual)
    """)
    test = predicting.check().tests["test_it"]
    assert (test.outcome, test.peak) == ("passed", 2**15)
