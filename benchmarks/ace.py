"""Time batched Taylor ACE against a loop, and measure the memory of Hessian-free ACE."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor, nn

import intervene as iv
from recipes.fitting import mlp


def looped_taylor(net: nn.Module, data: Tensor, values: Tensor) -> Tensor:
    """The expectation for feature 0, from one vectorised Hessian for each value and output."""
    mean, covariance = data.mean(0), data.T.cov(correction=0)
    covariance[0] = covariance[:, 0] = 0
    rows = []
    for value in values:
        mean[0] = value
        row = net(mean).detach()
        for output in range(len(row)):
            hessian = torch.autograd.functional.hessian(
                lambda x, o=output: net(x)[o], mean, vectorize=True
            )
            row[output] += (hessian * covariance).sum() / 2
        rows.append(row)
    return torch.stack(rows)


def median_time(job: Callable[[], Tensor], repeats: int) -> tuple[float, Tensor]:
    """The median seconds after one warm-up, and the result."""
    result, seconds = job(), []
    for _ in range(repeats):
        began = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), result


def wide_job(features: int, device: str) -> tuple[float, float]:
    """The seconds of Hessian-free ACE on 784 inputs, and this process's peak resident gigabytes."""
    net = mlp(784, 10, 0, width=128).append(nn.Softmax(-1)).to(device)
    data = torch.rand(10_000, 784)
    began = time.perf_counter()
    iv.ace(net, data, range(features), method="hessian_free")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return time.perf_counter() - began, peak / 1e9


def main(argv: list[str] | None = None) -> int:
    """Print both measurements. Returns 1 if the batched and looped results disagree."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--features", type=int, default=8, help="how many of the 784 to attribute")
    args = parser.parse_args(argv)

    # In a process of its own and first, so that the peak is this job's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(wide_job, args.features, args.device).result()
    print(f"Hessian-free, {args.features} of 784 inputs: {seconds:.1f} s, host peak {peak:.2f} GB")

    net = mlp(20, 10, 0).append(nn.Softmax(-1)).to(args.device)
    data, values = torch.randn(1000, 20).to(args.device), torch.linspace(-2, 2, 100)
    ours, found = median_time(
        lambda: iv.ace(net, data, 0, values, method="taylor").expectation, args.repeats
    )
    loop, expected = median_time(lambda: looped_taylor(net, data, values).cpu(), args.repeats)
    gap = (found - expected).abs().max().item()
    print(
        f"Taylor, 20 inputs, 100 values, 10 outputs: {ours * 1e3:.1f} ms, loop {loop * 1e3:.0f} ms"
    )
    print(f"speed-up {loop / ours:.0f} x; largest difference {gap:.1e}")
    return int(gap > 1e-4)


if __name__ == "__main__":
    sys.exit(main())
