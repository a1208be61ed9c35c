"""Distributed code that names CUDA and NCCL, where there is neither."""

import textwrap

import pytest

REDIRECT = "--gpu-budget-redirect-cuda"
TRAINING = """
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

def train(kind, says_cuda, rank, device):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    if says_cuda:
        device = torch.device("cuda", rank)
        dist.init_process_group("nccl", device_id=device)
        torch.cuda.set_device(rank)
        dist.barrier(dist.new_group(backend="nccl"), device_ids=[rank])
        assert (torch.cuda.device_count(), torch.cuda.current_device()) == (2, rank)
        assert torch.ones(1).cuda().device == device and torch.ones(1).cuda().get_device() == rank
    if kind == "ddp":
        cards = {"device_ids": [rank], "output_device": rank} if says_cuda else {}
        model = nn.parallel.DistributedDataParallel(model.to(device), **cards)
    elif kind == "fsdp":
        model = fsdp.FullyShardedDataParallel(model, device_id=rank if says_cuda else device)
    else:
        fsdp.fully_shard(model, mesh=init_device_mesh(device.type, (2,)))
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.ones(8, 1024, device=device)
    for _ in range(2):
        model(batch).sum().backward()
        optimizer.step()
"""


def test_each_rank_is_predicted_as_if_it_had_named_the_device(predicting):
    source = """
        @pytest.mark.parametrize("kind", ["ddp", "fsdp", *{"fully_shard"} & set(dir(fsdp))])
        def test_it(profiler, kind):
            says_cuda = bool(knob("CUDA", 0))
            profiler.spawn(train, kind, says_cuda, backend="nccl" if says_cuda else None)
    """
    predicting.write(TRAINING + textwrap.dedent(source))
    named, redirected = (
        {
            name: [rank["peak_allocated_bytes"] for rank in each["distributed"]["ranks"]]
            for name, test in result.tests.items()
            for each in test.measurements
        }
        for result in (predicting.check(), predicting.check(CUDA=1))
    )
    assert redirected == named and min(named["test_it[ddp]"]) > 40 * 2**20


def test_synchronized_batch_norm_computes_what_one_norm_over_all_batches_does(predicting):
    predicting.write("""
        def outcome(norm, rows, device):
            torch.manual_seed(0)
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
            batch, gradient = (3 * torch.randn(8, 4, 5)[rows].to(device) + 1 for _ in range(2))
            output = norm.to(device)(batch.requires_grad_())
            output.backward(gradient)
            parts = output, batch.grad, norm.running_mean, norm.running_var
            return [part.detach().cpu() for part in (*parts, norm.weight.grad, norm.bias.grad)]

        def test_it(profiler):
            rows = slice(0, 3), slice(3, 8)
            ranks = profiler.spawn(lambda rank: outcome(nn.SyncBatchNorm(4), rows[rank], "cuda"))
            joins = [torch.cat] * 2 + [lambda pair: pair[1]] * 2 + [sum] * 2
            joined = [join(pair) for join, pair in zip(joins, zip(*ranks.returned))]
            whole = outcome(nn.BatchNorm1d(4), slice(8), "cpu")
            torch.testing.assert_close(joined, whole, rtol=1e-4, atol=1e-4)
    """)
    predicting.check(REDIRECT).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "code",
    ["model.to('cuda:1')", "nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[1])"],
)
def test_another_rank_s_card_is_refused(predicting, code):
    predicting.write(f"""
        def train(rank):
            model = nn.Linear(2, 2)
            {code}

        def test_it(profiler):
            profiler.spawn(train)
    """)
    result = predicting.check(REDIRECT)
    result.assert_outcomes(failed=1)
    assert "Rank 0 of 2" in result.text and "a second GPU (cuda:1)" in result.text
