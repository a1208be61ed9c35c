"""profiler.spawn under fake=True, against arithmetic and against real ranks."""

import os
import textwrap

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytest import approx

MIB = 2**20
#: From the H100's data sheet, in one direction.
LINK_BYTES_PER_S = 450e9
#: cuBLAS's on an H100, for forward and for backward.
WORKSPACES_MIB = 64
TRAINING = """
import gc
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import parallel

fake = pytest.mark.gpu_budget(gpu="H100", fake=True)

def layers(width):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(8)))

def ddp(model, size):
    return nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[0])

def wrapped(model, size):
    policy = ModuleWrapPolicy({nn.Linear})
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)

def sharded(model, size):
    for part in (*model, model):
        fsdp.fully_shard(part)
    return model

def split(model, size):
    styles = [parallel.ColwiseParallel(), parallel.RowwiseParallel()] * 4
    plan = {str(number): style for number, style in enumerate(styles)}
    return parallel.parallelize_module(model, init_device_mesh("cuda", (size,)), plan)

def stepping(model, width):
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), torch.ones(1, width).cuda()

    def step():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return step

def build(world_size, how, width=8192):
    dist.init_process_group("nccl")
    return stepping(how(layers(width), world_size), width)
"""


@pytest.fixture
def ranks(predicting):
    write = predicting.write
    predicting.write = lambda source: write(TRAINING + textwrap.dedent(source))
    return predicting


def passing(suite, *args):
    """The measurements of each test."""
    result = suite.check(*args)
    assert result.ret == 0, result.text
    return {name: test.measurements for name, test in result.tests.items()}


def talk_of(measurement):
    return measurement["distributed"]["ranks"][0]["communication"]


# Eight layers of 256 MiB. A shard of all weights is 32 MiB, and so is one of all gradients.
@pytest.mark.parametrize(
    ("how", "held_mib", "calls", "moved_bytes"),
    [
        # Weights, gradients and buckets.
        ("ddp", (3 * 2048, 3 * 2048 + 1), {"all_reduce": 8}, 2 * 2048 * MIB),
        # A layer, the next one and a gradient; then also the buffers that carry them.
        ("wrapped", (768, 1100), {"all_gather": 16, "reduce_scatter": 8}, 3 * 2048 * MIB),
        ("sharded", (768, 1350), {"all_gather": 16, "reduce_scatter": 8}, 3 * 2048 * MIB),
        # A row of activations for each pair of layers, and of gradients for all but the first.
        ("split", (64, 69), {"all_reduce": 7}, 2 * 7 * 8192 * 4),
    ],
)
def test_a_rank_of_64_has_the_memory_and_traffic_that_its_sizes_give(
    ranks, monkeypatch, how, held_mib, calls, moved_bytes
):
    monkeypatch.setattr("pytest_gpubudget.profiler.spawn.job.run", None)  # It starts processes.
    ranks.write(f"""
        @fake
        def test_it(profiler):
            profiler.spawn(build, {how}, world_size=64, steps=2, warmup=2, items=3)
    """)
    result = ranks.check()
    result.assert_outcomes(passed=1)
    test, sent = result.tests["test_it"], moved_bytes * 63 / 64
    (found,) = test.measurements
    assert held_mib[0] <= test.peak - WORKSPACES_MIB <= held_mib[1]
    assert (talk_of(found)["calls"], talk_of(found)["bytes_sent"]) == (calls, sent)
    assert (found["distributed"]["bytes_sent"], found["items"]) == (64 * sent, 64 * 3)
    latencies_s = sum(calls.values()) * 50e-6
    least_s = sent / LINK_BYTES_PER_S
    assert least_s < found["gpu_time"]["link_s"] < 1.5 * least_s + latencies_s
    assert found["gpu_time"]["link_s"] < found["gpu_step_ms"] / 1e3
    assert "only rank 0 has run" in result.text and "network between machines" in result.text


def test_it_has_the_figures_of_real_ranks(ranks):
    ranks.write("""
        def train(profiler, world_size):
            for how in (split, wrapped, sharded, ddp):
                profiler(build(world_size, how, 768), name=how.__name__, steps=2, warmup=2)
                gc.collect()

        @pytest.mark.gpu_budget(gpu="H100")
        def test_real(profiler): profiler.spawn(train)

        @fake
        def test_fake(profiler): profiler.spawn(train)
    """)

    def figures(found):
        peak, sent = found["memory"]["peak_allocated_bytes"], found["distributed"]["bytes_sent"]
        return peak, sent, talk_of(found)["calls"], found["gpu_step_ms"]

    found = passing(ranks)
    real, fake = ({m["name"]: figures(m) for m in found[t]} for t in ("test_real", "test_fake"))
    assert len(real) == 4 and fake == real


def test_a_collective_is_hidden_until_its_result_is_used(ranks):
    ranks.write("""
        def train(how):
            message, other = torch.ones(2**28, device="cuda"), torch.ones(8192, 8192).cuda()
            def step():
                work = dist.all_reduce(message, async_op=how != "blocking")
                if how == "used at once":
                    work.wait()
                    message[:1].neg()
                other @ other
            return step

        @pytest.mark.parametrize("how", ["blocking", "used at once", "left alone"])
        @fake
        def test_it(profiler, how): profiler.spawn(train, how, world_size=8)
    """)
    times = {name[8:-1]: found["gpu_time"] for name, (found,) in passing(ranks).items()}
    link_s, hidden_s = times["blocking"]["link_s"], times["left alone"]["step_s"][1]
    assert hidden_s > link_s > 2 * 7 / 8 * 2**30 / LINK_BYTES_PER_S
    assert hidden_s == approx(times["left alone"]["busy_s"][1], rel=0.02)
    for how in ("blocking", "used at once"):
        assert times[how]["step_s"][1] == approx(hidden_s + link_s, rel=0.02)
        assert times[how]["not_derived"] == []


def test_ddp_hides_all_but_its_last_bucket_behind_backward(ranks):
    ranks.write("""
        def train():
            model, batch = layers(8192).cuda(), torch.ones(4096, 8192).cuda()
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            return lambda: (model(batch).sum().backward(), optimizer.step())

        @fake
        def test_it(profiler): profiler.spawn(train, world_size=8, steps=2, warmup=2)
    """)
    time = passing(ranks)["test_it"][0]["gpu_time"]
    assert time["step_s"][1] - time["busy_s"][1] == approx(time["link_s"] / 8, rel=0.2)


def test_a_card_without_a_link_speed_has_bytes_and_no_time_for_them(ranks):
    ranks.write("""
        @pytest.mark.gpu_budget(gpu="4090", fake=True)
        def test_it(profiler): profiler.spawn(build, sharded, world_size=4)
    """)
    (found,) = passing(ranks)["test_it"]
    assert talk_of(found)["bytes_sent"] == 3 * 2048 * MIB * 3 / 4
    time = found["gpu_time"]
    assert (time["link_s"], time["most_s"]) == (0, None)
    assert time["not_derived"] == ["collectives on a card without a link speed"]


def test_known_values_are_exchanged_as_between_equal_ranks(ranks):
    ranks.write("""
        def talk():
            counts = {}
            for how in ("SUM", "MAX", "PRODUCT"):
                count = torch.tensor(2, device="cuda")
                dist.all_reduce(count, getattr(dist.ReduceOp, how))
                counts[how] = count.item()
            part, objects = torch.zeros(2, dtype=torch.long), [None] * 16
            dist.reduce_scatter(part, list(torch.arange(32).split(2)))
            dist.all_gather_object(objects, {"seen": 5})
            few = torch.tensor(3)
            dist.all_reduce(few, group=dist.new_group([0, 1, 2, 3]))
            return counts, part.tolist(), objects, few.item()

        @fake
        def test_it(profiler):
            counts = {"SUM": 32, "MAX": 2, "PRODUCT": 2**16}
            expected = counts, [0, 16], [{"seen": 5}] * 16, 12
            assert profiler.spawn(talk, world_size=16).returned == [expected]
    """)
    ranks.check().assert_outcomes(passed=1)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_an_unused_weight_gets_no_gradient_under_ddp(ranks, option):
    ranks.write(f"""
        def train():
            model = layers(2048)
            model[0].unused = nn.Linear(2048, 2048, bias=False)
            both = nn.parallel.DistributedDataParallel(model.cuda(), {option}=True)
            for _ in range(2):
                both(torch.ones(1, 2048).cuda()).sum().backward()
            return [name for name, weight in model.named_parameters() if weight.grad is None]

        @fake
        def test_it(profiler):
            assert profiler.spawn(train, world_size=64).returned == [["0.unused.weight"]]
    """)
    ranks.check().assert_outcomes(passed=1)


def test_synchronized_batch_norm_exchanges_its_statistics(ranks):
    ranks.write("""
        def train():
            model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.BatchNorm2d(64))
            model = ddp(nn.SyncBatchNorm.convert_sync_batchnorm(model), 64)
            batch = torch.ones(64, 3, 256, 256, device="cuda")
            return lambda: model(batch).sum().backward()

        @fake
        def test_it(profiler): profiler.spawn(train, world_size=64, steps=2, warmup=2)
    """)
    (found,) = passing(ranks)["test_it"]
    assert talk_of(found)["calls"] == {"all_gather": 1, "all_reduce": 2, "broadcast": 2}
    # The norm's input and both gradients, beside the batch.
    assert found["memory"]["peak_allocated_bytes"] == approx((3 * 1024 + 48) * MIB, rel=0.01)


def test_a_list_of_sharded_tensors_keeps_each_ones_shape_and_placement(ranks):
    ranks.write("""
        from torch.distributed.tensor import Replicate, Shard, ones

        def roots():
            mesh = init_device_mesh("cuda", (4,))
            kinds = [(8, Shard(0)), (8, Shard(1)), (16, Shard(0)), (8, Replicate())] * 2
            parts = [ones(rows, 4, device_mesh=mesh, placements=[how]) for rows, how in kinds]
            results = torch._foreach_sqrt(parts)
            assert [(len(each), *each.placements) for each in results] == kinds

        @fake
        def test_it(profiler): profiler.spawn(roots, world_size=4)
    """)
    ranks.check().assert_outcomes(passed=1)


def test_the_process_is_left_as_it_was_even_after_an_error(ranks):
    ranks.write("""
        @fake
        def test_it(profiler):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            model, before = layers(1024), dict(os.environ)

            def train(world_size):
                os.environ["NCCL_DEBUG"] = "INFO"
                stepping(sharded(model, world_size), 1024)()
                raise KeyError(dist.get_world_size())

            for size in (64, 8):
                with pytest.raises(KeyError, match=str(size)):
                    profiler.spawn(train, world_size=size)
            assert (dist.get_backend(), dist.get_world_size()) == ("gloo", 1)
            assert type(model[0].weight) is nn.Parameter and dict(os.environ) == before
            dist.destroy_process_group()
    """)
    ranks.check().assert_outcomes(passed=1)
    assert not dist.is_initialized() and "WORLD_SIZE" not in os.environ


def test_without_measuring_no_process_is_started_either(ranks):
    ranks.write("""
        @fake
        def test_it(profiler):
            assert profiler.spawn(lambda: os.getpid(), world_size=3).returned == [os.getpid()]
    """)
    ranks.run().assert_outcomes(passed=1)


def test_keeping_the_layers_gathered_fails_against_the_baseline(ranks):
    ranks.write("""
        def shard(model, size):
            for part in (*model, model):
                fsdp.fully_shard(part, reshard_after_forward=not knob("KEEPS", 0))
            return model

        @fake
        def test_it(profiler): profiler.spawn(build, shard, world_size=64)
    """)
    ranks.update().assert_outcomes(passed=1)
    verdicts = [ranks.check(KEEPS=keeps).tests["test_it"].verdicts["memory"] for keeps in (0, 1)]
    assert verdicts == ["pass", "fail"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_is_small_and_spares_a_real_one(ranks):
    dcp.save({"weight": torch.ones(512, 512)}, checkpoint_id=ranks.path / "real")
    before = {path: path.read_bytes() for path in (ranks.path / "real").iterdir()}
    ranks.write("""
        import torch.distributed.checkpoint as dcp

        def train(folder):
            state = sharded(layers(8192), 64).state_dict()
            dcp.save(state, checkpoint_id=folder)
            dcp.load(state, checkpoint_id=folder)

        @pytest.mark.parametrize("folder", ["real", "new"])
        @fake
        def test_it(profiler, folder): profiler.spawn(train, folder, world_size=64)
    """)
    ranks.check().assert_outcomes(passed=2)
    assert {path: path.read_bytes() for path in (ranks.path / "real").iterdir()} == before
    assert 0 < sum(path.stat().st_size for path in (ranks.path / "new").iterdir()) < MIB
