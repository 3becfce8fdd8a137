"""Keeping out of a job those of cuDNN's kernels that do not suit it.

Its attention is torch's first choice on recent GPUs, and builds a plan for each new shape of its
inputs. A job has many shapes, and runs most of them only a few times. Its recurrent layers have no
backward pass in evaluation mode.
"""

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.backends import cuda, cudnn


@contextlib.contextmanager
def without_cudnn(net: nn.Module) -> Iterator[None]:
    """Use torch's other kernels within the block. A user's choice of cuDNN's attention stands."""
    with contextlib.ExitStack() as stack:
        if cuda.cudnn_sdp_enabled() and cuda.mem_efficient_sdp_enabled():
            cuda.enable_cudnn_sdp(False)
            stack.callback(cuda.enable_cudnn_sdp, True)
        if any(isinstance(module, nn.RNNBase) for module in net.modules()):
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield
