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
