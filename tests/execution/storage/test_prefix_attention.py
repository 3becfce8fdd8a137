"""Attention on a cached prefix, against attention on the joined keys and values."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close
from transformers.integrations.sdpa_attention import repeat_kv

from intervene.execution.storage import prefix_attention


@pytest.mark.parametrize("repeats", [1, 3])
def test_grouped_keys_are_repeated_without_a_copy_of_the_prefix(repeats, monkeypatch):
    torch.manual_seed(0)
    past, new = torch.randn(2, 2, 2, 9, 4), torch.randn(2, 6, 2, 2, 4, requires_grad=True)
    query, mask = torch.randn(6, 2 * repeats, 2, 4), torch.rand(6, 1, 2, 11) > 0.3
    joined = [repeat_kv(x, repeats) for x in torch.cat([past.repeat(1, 3, 1, 1, 1), new], dim=3)]
    expected = attention(query, *joined, attn_mask=mask)

    layer = prefix_attention.ReadOnlyLayer(
        9, lambda: past[0], lambda: past[1], records=False, is_sdpa=True
    )
    keys, values = (repeat_kv(x, repeats) for x in layer.update(*new))
    assert_close(keys + 0, joined[0])  # any other use forms the tensor
    monkeypatch.delattr(prefix_attention, "_concatenated")
    found = attention(query, keys, values, attn_mask=mask)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), new) for x in (found, expected)))
