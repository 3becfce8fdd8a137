"""The pretend GPU against cases counted by hand, and the table of counts on a tiny model."""

import copy
import doctest
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from benchmarks import counts, pretend_gpu
from benchmarks.pretend_gpu import CUDA, PretendGPU

TINY = counts.Sizes(
    layers=2,
    width=16,
    mlp_width=24,
    heads=2,
    key_value_heads=1,
    vocabulary=50,
    examples=12,
    batch_size=4,
    tokens=6,
    seeds=2,
)


@pytest.fixture
def gpu():
    with PretendGPU() as gpu:
        yield gpu


def totals(step):
    return step.kernels.total(), step.syncs.total(), step.copies.total()


# `x` is on the device and `host` is not. Each case gives its kernels, syncs and copies.
CASES = {
    "three operations": (lambda x, host: (x @ x + 1).relu(), (3, 0, 0)),
    "views": (lambda x, host: x.T[0].unsqueeze(0).detach(), (0, 0, 0)),
    "work on the host": (lambda x, host: (host @ host).sum().item(), (0, 0, 0)),
    "a scalar from the host": (lambda x, host: x * host.sum(), (1, 0, 0)),
    "a cast": (lambda x, host: x.to("cuda", torch.bfloat16), (1, 0, 0)),
    "already there": (lambda x, host: torch.as_tensor(x.to(0), device="cuda"), (0, 0, 0)),
    "zeros": (lambda x, host: torch.zeros(2, device="cuda"), (1, 0, 0)),
    "zeros_like": (lambda x, host: torch.zeros_like(x, device=x.device), (1, 0, 0)),
    "empty": (lambda x, host: torch.empty(2, device="cuda"), (0, 0, 0)),
    "padding": (lambda x, host: pad_sequence([x[0], x[1, :1]]) + x, (3, 0, 0)),
    "item": (lambda x, host: x.sum().item(), (1, 1, 0)),
    "a branch": (lambda x, host: bool(x.any()), (1, 1, 0)),
    "tolist": (lambda x, host: x.tolist(), (0, 1, 0)),
    "a download": (lambda x, host: x.cpu() + host, (0, 1, 0)),
    "a download in place": (lambda x, host: host.copy_(x) + host, (0, 1, 0)),
    "a mask": (lambda x, host: x[x > 0], (2, 1, 0)),
    "indices on the device": (lambda x, host: x[x.argmax(0)], (2, 0, 0)),
    "indices on the host": (lambda x, host: x[host.argmax(0)], (1, 1, 1)),
    "a blocking upload": (lambda x, host: host.to(x), (0, 1, 1)),
    "a non-blocking upload": (lambda x, host: host.to("cuda", non_blocking=True), (0, 0, 1)),
    "non-blocking by position": (lambda x, host: host.cuda(0, True), (0, 0, 1)),
    "a blocking upload in place": (lambda x, host: x.copy_(host), (0, 1, 1)),
    "a non-blocking one in place": (lambda x, host: x.copy_(host, non_blocking=True), (0, 0, 1)),
    "a list": (lambda x, host: x.new_tensor([1, 2]) + x, (1, 1, 1)),
    "an array": (lambda x, host: torch.as_tensor(np.ones(2), device="cuda"), (0, 1, 1)),
}


@pytest.mark.parametrize(("work", "expected"), CASES.values(), ids=CASES)
def test_kernels_syncs_and_copies(gpu, work, expected):
    x, host = torch.eye(2).cuda(), torch.eye(2)
    gpu.reset()
    work(x, host)
    assert totals(gpu.counts) == expected


def test_tensors_report_the_device_and_keep_their_values():
    host, mem_get_info = torch.arange(3.0), torch.cuda.mem_get_info
    with PretendGPU():
        x, layer = host.cuda(), torch.nn.Linear(3, 1).to("cuda")
        layer(x).backward()
        for tensor in (x, x[1:], x + 1, copy.deepcopy(x), layer.weight, layer.weight.grad):
            assert (tensor.device, tensor.is_cuda, tensor.is_cpu) == (CUDA, True, False)
        for tensor in (host, x.cpu(), torch.zeros_like(x, device="cpu")):
            assert (tensor.device.type, tensor.is_cuda, tensor.is_cpu) == ("cpu", False, True)
        assert x.to("meta").is_meta
        assert x.add_(1).tolist() == [1, 2, 3]
        assert host.tolist() == [0, 1, 2]
    assert x.is_cpu
    assert torch.cuda.mem_get_info is mem_get_info


@pytest.mark.parametrize(
    ("work", "error", "message"),
    [
        (lambda x, host: x + host, RuntimeError, "same device"),
        (lambda x, host: torch.cat([host, x]), RuntimeError, "same device"),
        (lambda x, host: host[x.long()], RuntimeError, "CPU tensor cannot take indices"),
        (lambda x, host: x.numpy(), TypeError, "to numpy"),
        (lambda x, host: x.to("cuda:1"), RuntimeError, "no cuda:1"),
        (
            lambda x, host: torch.rand(2, device="cuda", generator=torch.Generator()),
            RuntimeError,
            "generator",
        ),
    ],
)
def test_it_raises_where_a_card_would(gpu, work, error, message):
    with pytest.raises(error, match=message):
        work(torch.ones(2).cuda(), torch.ones(2))


def upload():
    return torch.ones(2).cuda().requires_grad_()


def sine(x):
    return x.sin()


def test_work_is_traced_to_its_origin_until_a_reset(gpu):
    x = upload()
    sine(x).backward(x.detach())  # the gradient is a cosine and a product
    first = gpu.reset()
    assert first.kernels == {"test_counts.py:sine": 3}
    assert first.syncs == first.copies == {"test_counts.py:upload": 1}
    assert totals(gpu.counts) == (0, 0, 0)


def test_each_attention_shape_counts_once(gpu):
    for tokens, device in [(3, "cuda"), (5, "cuda"), (3, "cuda"), (7, "cpu")]:
        x = torch.ones(1, 2, tokens, 4, device=device, requires_grad=tokens == 5)
        if (output := scaled_dot_product_attention(x, x, x)).requires_grad:
            output.sum().backward()
    shapes = gpu.counts.attention_shapes
    assert [(shape.queries, shape.backward) for shape in shapes] == [
        (3, False),
        (5, False),
        (5, True),
    ]
    assert {*shapes.values()} == {"test_counts.py:test_each_attention_shape_counts_once"}


def test_the_example_runs():
    result = doctest.testmod(pretend_gpu)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_step_has_every_fit_whether_or_not_they_share_an_optimizer(gpu, shared, kind):
    weights = [upload() for _ in range(3)]
    groups = [weights] if shared else [[weight] for weight in weights]
    optimizers = [torch.optim.Adam(group, **kind) for group in groups]

    def step():
        for weight in weights:
            weight.grad = torch.ones(2).cuda()
        for optimizer in optimizers:
            optimizer.step()

    def train():
        torch.zeros(1, device="cuda")  # set-up
        for _ in range(10):
            step()

    step()  # creates the optimizers' state
    gpu.reset()
    step()
    alone = gpu.reset()
    assert alone.kernels["optimizer"] >= len(optimizers)
    measurement = counts.count_steps(gpu, train)
    assert measurement.step == alone
    assert totals(measurement.step)[1:] == (3, 3)
    assert (measurement.setup_kernels, measurement.trained) == (1, 6)


def test_too_short_a_run_is_refused():
    with pytest.raises(ValueError, match="more examples"):
        counts.measure("plain", replace(TINY, examples=8))


def test_a_step_that_leaves_out_some_cells_is_refused(monkeypatch):
    sweep_das = counts.iv.sweep_das
    monkeypatch.setattr(counts.iv, "sweep_das", lambda *a, **k: sweep_das(*a, **k, layers=1))
    with pytest.raises(ValueError, match="only 2 of the sweep's 4 cells"):
        counts.measure("sweep", TINY)


def parse(table):
    header, _, *lines = (line.strip("| ").split(" | ") for line in table.splitlines())
    return header[1:], {name: [int(n.replace(",", "")) for n in row] for name, *row in lines}


def test_the_table(capsys):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(TINY).items()]
    counts.main([*flags, "--origins"])
    (titles, rows), *parts = map(parse, capsys.readouterr().out.split("\n\n"))
    assert titles == ["one fit", "4-cell sweep", "`replay=False`"]
    fit, sweep, plain = rows["kernels per step"]
    assert 0 < fit < min(sweep, plain)
    fit, sweep, plain = rows["kernels in set-up"]
    assert plain < min(fit, sweep)  # it fills no cache
    assert min(rows["attention shapes, set-up and 3 steps"]) > 0
    names = ["kernels", "host syncs", "host-to-device copies"]
    for name, (_, origins) in zip(names, parts, strict=True):
        assert [*map(sum, zip(*origins.values(), strict=True))] == rows[f"{name} per step"]
