"""Suites that name CUDA, on a machine without it."""

import shutil

import pytest
import torch

from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is not stood in for")

REDIRECT = "--gpu-budget-redirect-cuda"

TRAINING = """
    from torch.utils.data import DataLoader, TensorDataset
    DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def train(move, kind, pin):
        torch.manual_seed(0)
        model = move(nn.Sequential(nn.Linear(256, 1024), nn.Dropout(), nn.Linear(1024, 256)))
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(kind)
        for (batch,) in DataLoader(TensorDataset(torch.randn(96, 256)), 32, pin_memory=pin):
            with torch.autocast(kind, torch.float16):
                loss = model(move(batch)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert optimizer.state and loss.item() > 0

    pytestmark = pytest.mark.gpu_budget(mb=100)
    def test_portable(profiler):
        train(lambda x: x.to(profiler.device), profiler.device.type, False)

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="slow elsewhere")
    def test_cuda():
        train(lambda x: x.cuda(), "cuda", True)
        torch.cuda.synchronize()

    def test_chosen():
        if DEVICE.type == "cpu":
            pytest.skip("needs a GPU")
        train(lambda x: x.to(DEVICE, non_blocking=True), "cuda", True)

    def test_other_reason():
        pytest.skip("not on Sundays")
"""


def test_code_that_names_cuda_gets_the_same_prediction_as_portable_code(predicting):
    predicting.write(TRAINING)
    result = predicting.check("-W", "error")
    result.assert_outcomes(passed=3, skipped=1)
    assert not torch.cuda.is_available() and not torch._C._len_torch_function_stack()
    portable = result.tests["test_portable"].peak
    assert [test.peak for test in result.tests.values()] == [*[portable] * 3, None]
    plain = predicting.pytester.runpytest_inprocess()
    plain.stdout.fnmatch_lines([f"*2 * skipped for want of a GPU*{REDIRECT}*"])
    assert "for want of" not in result.text
    predicting.run(REDIRECT).assert_outcomes(passed=3, skipped=1)


IDIOMS = [
    "x = torch.ones(2, device='cuda'); assert x.is_cuda and x.device == torch.device('cuda:0')",
    "x = torch.ones(2).cuda(0); assert not x.cpu().is_cuda and x.cpu().numpy().sum() == 2",
    "x = torch.tensor([1.0], device=0); assert (x + 1).device.type == 'cuda'",
    "m = nn.Linear(2, 2).to('cuda:0'); assert next(m.parameters()).is_cuda",
    "m = nn.Linear(2, 2, device='cuda'); m(m.weight).sum().backward(); assert m.bias.grad.is_cuda",
    "m = nn.Linear(2, 2).cuda().half().cpu(); assert not m.weight.is_cuda",
    "with torch.device('cuda'): assert nn.Linear(2, 2).weight.is_cuda",
    "x = torch.empty(2, pin_memory=True).pin_memory(); assert x.cuda(non_blocking=True).is_cuda",
    "with torch.autocast('cuda'): x = torch.ones(2, 2).cuda(); assert (x @ x).dtype == torch.half",
    "with torch.cuda.amp.autocast(): assert torch.is_autocast_enabled()",
    "assert torch.cuda.amp.GradScaler().is_enabled()",
    "torch.manual_seed(0); torch.cuda.manual_seed_all(0); torch.cuda.set_device(0)",
    "g = torch.Generator('cuda').manual_seed(0); torch.randn(2, device='cuda', generator=g)",
    "torch.save(mib(1, 'cuda'), 'x.pt'); assert torch.load('x.pt', map_location='cuda').is_cuda",
    "e = torch.cuda.Event(enable_timing=True); e.record(); assert e.elapsed_time(e) == 0",
    "assert 'A100' in torch.cuda.get_device_name() and torch.cuda.is_bf16_supported()",
    "with torch.cuda.device(0), torch.cuda.nvtx.range('x'), torch.random.fork_rng(): pass",
    "assert isinstance(torch.cuda.streams.Stream(), torch.cuda.Stream)",
    "torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start('x')); torch.cuda.utilization()",
    "with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(): pass",
    "torch.cuda.check_error(torch.cuda.cudart().cudaProfilerStart())",
    "m = torch.cuda.memory; m._record_memory_history(); m._dump_snapshot('memory.pickle')",
    "torch.cuda.Stream(priority=torch.cuda.Stream.priority_range()[1])",
    "torch.backends.cuda.cufft_plan_cache.clear()",
    "assert torch.fx.symbolic_trace(nn.Linear(2, 2).cuda())(torch.ones(1, 2).cuda()).is_cuda",
    "torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save('traced.pt'); "
    "assert torch.jit.load('traced.pt', map_location='cuda').weight.is_cuda",
    "assert [isinstance(torch.ones(1, device=d), torch.cuda.FloatTensor) for d in (0, 'cpu')] "
    "== [True, False]",
    "kind = type('Mine', (torch.Tensor,), {}); y = kind(torch.ones(2).cuda()) + kind([1.0, 2])[0]; "
    "assert (type(y), y.is_cuda, y.tolist()) == (kind, True, [2, 2])",
    "from torch.nn.attention.bias import causal_lower_right; x = torch.ones(1, 2, 8, 8).cuda(); "
    "nn.functional.scaled_dot_product_attention(x[:, :, 4:], x, x, causal_lower_right(4, 8))",
    "assert isinstance(torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph)",
    "assert torch.ones(2).type(torch.cuda.FloatTensor).is_cuda",
    "assert torch.cuda.FloatTensor([1, 2]).is_cuda and torch.cuda.LongTensor(3).shape == (3,)",
    "m = nn.Linear(2, 2).cuda(); m(m.weight).sum().backward(); "
    "torch.optim.Adam(m.parameters(), fused=True).step()",
    "m = nn.DataParallel(nn.Linear(2, 2)).cuda(); assert m(torch.ones(4, 2).cuda()).is_cuda",
    "m = nn.DataParallel(nn.PReLU()); assert m.module.weight.is_cuda and m.device_ids == [0]",
    "assert nn.DataParallel(nn.Identity())(input={'x': [torch.ones(2)]})['x'][0].is_cuda",
    "g = torch.Generator('cuda'); assert torch.rand(2, generator=g, device=g.device).is_cuda",
    "assert [torch.Generator(d).device.type for d in (0, 'cpu')] == ['cuda', 'cpu']",
    "from torch.ao.quantization import FusedMovingAvgObsFakeQuantize as Q; "
    "assert Q().cuda()(torch.ones(2, 2).cuda()).is_cuda",
    "x = torch.ones(2, device='cuda', requires_grad=True); "
    "torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False).sum().backward()",
    "f = lambda x: torch.ones(1, device=x.device); x = torch.ones(2); "
    "assert [torch.vmap(f)(each).is_cuda for each in (x.cuda(), x)] == [True, False]",
    "f = lambda x: x.sum() * x.is_cuda; x = torch.ones(2); "
    "assert [torch.func.grad(f)(each).sum() for each in (x.cuda(), x)] == [2, 0]",
    "x = torch.ones(2).cuda(); torch.testing.assert_close(x, x.clone()); print(x)",
    "with torch.autocast('cuda'): nn.LSTM(8, 8).cuda()(torch.ones(2, 2, 8).cuda())",
    "torch.backends.cudnn.benchmark = False; assert nn.LSTM(2, 2).cuda()(torch.ones(1, 2).cuda())",
    "w = nn.Linear(2, 2).cuda().weight; assert not w.cpu().is_cuda and w.is_cuda and w.is_leaf",
    "w = nn.Parameter(torch.ones(2)); w.cuda().sum().backward(); assert w.is_cpu and w.grad.is_cpu",
    "m = nn.Linear(2, 2); w = m.weight; assert m.cuda().weight is w and w.is_cuda",
    "m = nn.Linear(2, 2); assert m(torch.ones(2)).is_cpu and m.weight.is_cpu",
    "m = nn.LazyLinear(2).cuda(); assert m.weight.is_cuda; m(mib(1, 'cuda').float()); "
    "assert m.weight.is_cuda",
    "torch.save([mib(1, 'cuda'), mib(1)], 'x.pt'); "
    "assert [x.is_cuda for x in torch.load('x.pt')] == [True, False]",
    "x = torch.ones(2).cuda(); assert x.type() == 'torch.cuda.FloatTensor'; "
    "assert x.type('torch.LongTensor').type() == 'torch.LongTensor'",
    "assert torch._C._nn._parse_to('cuda')[0] == torch.device('cuda')",
    "assert torch.cuda.get_device_properties(0).L2_cache_size == 40 * 2**20",
    "p = torch.cuda.get_device_properties(0); "
    "assert 2 * p.memory_clock_rate * 1e3 * p.memory_bus_width / 8 == 1555e9",
    "assert torch.tensor([0, 2, 2]).cuda().histc(3, 0, 2).tolist() == [1, 0, 2]",
    "x = torch.ones(1, 1, 4, 4, device='cuda').half(); "
    "assert nn.functional.interpolate(x, 2, mode='bilinear', antialias=True).sum() == 4",
    "torch.cuda.set_sync_debug_mode('warn'); assert torch.cuda.get_sync_debug_mode() == 1; "
    "torch.cuda.set_sync_debug_mode(0)",
    "x = torch.ones(2, 2).cuda(); x @ x; del x; torch._C._cuda_clearCublasWorkspaces(); "
    "assert torch.cuda.memory_allocated() == 0",
    "import inspect; from torch.utils.data import DataLoader as L; "
    "assert 'dataset' in inspect.signature(L).parameters and L([1], pin_memory=True).pin_memory",
    "torch.jit.script(nn.MultiheadAttention(4, 2))",
    "import torch.distributed.optim",
    "assert torch.backends.cudnn.version() > 7603 and torch.backends.cuda.is_built()",
    "assert torch.distributed.is_nccl_available() and torch.cuda.nccl.version() >= (2, 10)",
    "assert [*map(torch.get_device_module, (None, 'cpu'))] == [torch.cuda, torch.cpu]",
    "with torch.device('cuda'): assert torch.get_default_device() == torch.device('cuda:0')",
    "torch.set_default_tensor_type('torch.cuda.HalfTensor'); x = torch.ones(2); "
    "torch.set_default_tensor_type(torch.FloatTensor); "
    "assert (x.is_cuda, x.dtype, torch.ones(2).is_cuda) == (True, torch.half, False)",
    "with torch.Stream(device='cuda') as stream: stream.synchronize()",
    "from torch.backends.cuda import SDPAParams as P, can_use_flash_attention as can; "
    "q = torch.ones(1, 2, 8, 64).cuda(); "
    "assert [can(P(x, x, x, None, 0, False, False)) for x in (q, q.half())] == [False, True]",
    "torch.jit.trace(lambda x: x.view(x.size(0) * 2, -1), torch.ones(4, 2))",
    "from torch.testing._internal.two_tensor import TwoTensor; "
    "x = TwoTensor(mib(1, 'cuda'), mib(1, 'cuda')); assert (x + 1).is_cuda and x.cuda() is x",
    "import torch.distributed as d; from torch.distributed.fsdp import FullyShardedDataParallel "
    "as F; d.init_process_group('nccl', store=d.HashStore(), rank=0, world_size=1); "
    "F(nn.Linear(2, 2).cuda(), device_id=0).state_dict(); d.destroy_process_group()",
    "import torch.distributed as d; D = nn.parallel.DistributedDataParallel; "
    "d.init_process_group('nccl', store=d.HashStore(), rank=0, world_size=1); "
    "m = nn.PReLU().cuda(); m.forward = lambda x: x.device.type; "
    "seen = [D(m, ids)(torch.ones(2)) for ids in ([0], None)]; d.destroy_process_group(); "
    "assert seen == ['cuda', 'cpu']",
]


@pytest.mark.parametrize("measuring", [["--gpu-budget"], [REDIRECT]])
def test_idioms(predicting, measuring):
    tests = (f"def test_{n}():\n    {code}\n" for n, code in enumerate(IDIOMS))
    predicting.write("pytestmark = pytest.mark.gpu_budget(mb=100)\n" + "".join(tests))
    result = predicting.run(*measuring)
    reasons = dict(zip(IDIOMS, (test.reason for test in result.tests.values()), strict=True))
    assert {code: reason for code, reason in reasons.items() if reason} == {}


def test_autocast_casts_what_it_would_on_a_gpu(predicting):
    predicting.write("""
        class Square(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
            def forward(ctx, x):
                return x @ x

        @pytest.mark.gpu_budget
        def test_it():
            layer, host = nn.Linear(4, 4).cuda(), torch.ones(4, 4)
            with torch.autocast("cuda", torch.bfloat16):
                y = layer(host.cuda())
                assert (y.dtype, Square.apply(y).dtype) == (torch.bfloat16, torch.float32)
                assert (host @ host).numpy().dtype == "float32"
                assert torch.vmap(layer.weight.matmul)(host.cuda()).dtype is torch.bfloat16
            torch.distributions.Beta(y.abs() + 1, y.abs() + 1).rsample().sum().backward()
            assert torch.cuda.default_generators[0].initial_seed() == torch.cuda.initial_seed()
    """)
    predicting.check().assert_outcomes(passed=1)


@pytest.mark.parametrize("fake", [False, True])
def test_autocast_casts_the_parts_of_an_operator_under_inference_mode(predicting, fake):
    predicting.write(f"""
        @pytest.mark.gpu_budget(fake={fake})
        def test_it():
            x, y = torch.ones(64, 64, 512).cuda().half(), torch.zeros(64, 512).long().cuda()
            with torch.inference_mode(), torch.autocast("cuda"):
                assert nn.functional.cross_entropy(x, y).dtype is torch.float32
                assert nn.functional.interpolate(x, 8).dtype is torch.float32
                assert torch.cdist(x, x).dtype is torch.float32
                assert nn.LSTM(512, 4).cuda()(x.float())[0].dtype is torch.half
            with torch.inference_mode():
                assert nn.functional.cross_entropy(x, y).dtype is torch.half
    """)
    predicting.check().assert_outcomes(passed=1)


def test_a_policys_distribution_is_derived(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget
        def test_it():
            policy = torch.distributions.Normal(torch.ones(64, 4).cuda(), torch.ones(4).cuda())
            policy.log_prob(policy.sample())
    """)
    result = predicting.check()
    assert result.ret == 0 and "Not derived, so the real peak" not in result.text


def test_a_move_inside_a_transform_copies_only_what_is_on_the_host(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("start", ["cuda", "cpu"])
        def test_it(start):
            torch.vmap(lambda row: row.to("cuda").sin())(torch.ones(4, 2**18, device=start))
    """)
    assert [test.peak for test in predicting.check().tests.values()] == [8, 8]


def test_a_fixtures_gradient_is_where_its_tensor_is(predicting):
    predicting.write("""
        @pytest.fixture(scope="module")
        def weights():
            made = [torch.ones(2**20, device=d, requires_grad=True) for d in ("cuda", "cpu")]
            for weight in made:
                weight.sin().sum().backward()
            return made

        @pytest.mark.gpu_budget
        def test_it(weights):
            weights[0].sin().sum().backward()
    """)
    result = predicting.check()
    # The weight, its gradient, the cosine and the new gradient.
    assert result.tests["test_it"].peak == pytest.approx(16, abs=0.01)
    assert "a host tensor met" not in result.text


def test_what_is_counted_without_being_moved_is_said(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget(mb=100)
        def test_unmoved(): nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        def test_mixed(): torch.ones(2).cuda() + torch.ones(2)
        def test_right():
            model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).cuda()
            output = model(torch.ones(2, 2).cuda())[[0, 1]] * torch.tensor(2.0)
            nn.functional.cross_entropy(output, torch.tensor([0, 1]).cuda()).cpu().backward()
            torch.optim.Adam(model.parameters()).step()
    """)
    (unmoved,), (mixed,), right = (t.warnings for t in predicting.check().tests.values())
    assert "as if it were there, at test_it.py:" in unmoved
    assert "a host tensor met one on the GPU" in mixed and "torch.ones(2).cuda() +" in mixed
    assert right == []


def test_weights_that_are_offloaded_take_turns_on_the_card(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(mb=100)
        def test_it():
            for weight in [nn.Parameter(torch.ones(3 * 2**20)) for _ in range(4)]:
                weight.to("cuda")
    """)
    assert predicting.check().tests["test_it"].peak == 12


def test_what_a_subclass_does_inside_an_operator_counts(predicting):
    predicting.write("""
        class Packed(torch.Tensor):
            def __new__(cls, codes):
                return cls._make_wrapper_subclass(cls, codes.shape, device=codes.device)
            def __init__(self, codes): self.codes = codes
            def __tensor_flatten__(self): return ["codes"], None
            @classmethod
            def __torch_dispatch__(cls, func, types, args, kwargs=None):
                return func(args[0].codes.float())

        def test_it(profiler): Packed(mib(4, profiler.device)).sum()
    """)
    assert predicting.check().tests["test_it"].peak == pytest.approx(4 + 16, abs=0.01)


def test_torchs_memory_functions_read_the_prediction(predicting):
    predicting.write("""
        SHARED = mib(10).cuda()
        @pytest.mark.gpu_budget(mb=100)
        def test_it():
            assert SHARED.is_cuda and torch.cuda.memory_allocated() == 10 * 2**20
            mib(40, "cuda")
            assert torch.cuda.max_memory_allocated() == 50 * 2**20
            with torch.cuda.stream(torch.cuda.Stream()):
                mib(20, "cuda")
            assert torch.cuda.memory_reserved() == 70 * 2**20
            statistics = torch.cuda.memory_stats_as_nested_dict()
            assert statistics["active_bytes"]["all"]["peak"] == 50 * 2**20
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            assert torch.cuda.max_memory_reserved() == 10 * 2**20
    """)
    result = predicting.check()
    assert (result.ret, result.tests["test_it"].peak) == (0, 50)


@pytest.mark.parametrize(
    "code",
    [
        "torch.distributed.init_process_group('nccl', rank=0, world_size=2)",
        "torch.cuda.CUDAGraph().raw_cuda_graph()",
        "torch.ones(1).to('cuda:1')",
        "torch.ops.team.on_cuda(torch.ones(1).cuda())",
    ],
)
def test_what_cannot_be_stood_in_for_names_the_line(predicting, code):
    predicting.write(f"""
        @pytest.mark.gpu_budget(mb=100)
        def test_it(request):
            library = torch.library.Library("team", "FRAGMENT")
            request.addfinalizer(library._destroy)
            library.define("on_cuda(Tensor x) -> Tensor")
            library.impl("on_cuda", torch.clone, "CUDA")
            {code}
    """)
    result = predicting.check()
    result.assert_outcomes(failed=1)
    assert "A predicted GPU cannot stand in for" in result.text
    assert f"at test_it.py:18: {code}" in result.text


@pytest.mark.skipif(not COMPILES_UNDER_MODE, reason="this torch is too old for that")
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
def test_a_function_that_compiles_whole_still_does(predicting):
    predicting.write("""
        def heads(x):
            parts = x.unflatten(1, (2, 4)).split(1, 1)
            return nn.Unflatten(0, (2, 4))(1 / parts[0] ** 2 - parts[1].norm(dim=-1, keepdim=True))

        @pytest.mark.gpu_budget
        def test_it():
            compiled = torch.compile(heads, backend="eager", fullgraph=True)
            assert compiled(torch.ones(8, 8).cuda()).unique().tolist() == [-1]
    """)
    predicting.check().assert_outcomes(passed=1)


def test_compiled_code_is_redirected(predicting):
    predicting.write("""
        class Net(nn.Linear):
            def forward(self, x):
                with torch.autocast("cuda", torch.bfloat16):
                    y = super().forward(x)
                return y + torch.ones(8, device="cuda") + torch.ones(8, device=x.device)

        def test_it(profiler):
            model = torch.compile(Net(8, 8).cuda(), fullgraph=True)
            x = torch.ones(4, 8).cuda()
            assert profiler(lambda: model(x).sum().backward(), steps=30).peak_mb > 16
            assert model(x).is_cuda
    """)
    predicting.check(fresh=True).assert_outcomes(passed=1)


def test_fresh_runs_are_redirected_too(predicting):
    predicting.ini()
    predicting.use_virtual_clock()
    predicting.write("""
        def test_it(profiler, spend):
            profiler(lambda: (mib(2).cuda(), spend(knob("MS", 10))))
    """)
    predicting.update()
    assert predicting.check(MS=15).tests["test_it"].verdicts == {
        "memory": "pass",
        "leak": "pass",
        "work": "pass",
        "gpu_time": "pass",
        "time": "fail",
    }


def test_an_operator_in_python_finds_its_tensors_on_the_card(predicting):
    predicting.write("""
        @torch.library.custom_op("placed::for_cuda", mutates_args=(), device_types="cuda")
        def for_cuda(x: torch.Tensor) -> torch.Tensor:
            assert x.is_cuda and torch.empty_like(x).is_cuda
            return x + torch.ones(1, device=x.device)

        @torch.library.custom_op("placed::anywhere", mutates_args=())
        def anywhere(x: torch.Tensor) -> torch.Tensor:
            return x + x.is_cuda

        @anywhere.register_kernel("cuda")
        def _(x):
            raise RuntimeError("It would call an extension")

        @pytest.mark.gpu_budget(rerun=False)
        def test_it(profiler):
            x = torch.zeros(2**18, device="cuda")
            def step():
                assert (y := anywhere(for_cuda(x))).is_cuda and y[0] == 2
                assert anywhere(torch.zeros(1)) == 0
            profiler(step, steps=22)
    """)
    test = predicting.check().tests["test_it"]
    assert (test.outcome, test.peak) == ("passed", pytest.approx(3, abs=0.01))


def test_a_wait_raises_where_the_code_has_asked_for_that(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget
        def test_it():
            x = torch.ones(2).cuda()
            torch.cuda.set_sync_debug_mode("error")
            torch.cuda.synchronize()
            with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
                x.sum().item()
            torch.cuda.set_sync_debug_mode("default")
            assert x.sum().item() == 2
    """)
    predicting.check().assert_outcomes(passed=1)
