"""ACE against closed forms, loops and scikit-learn."""

import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from sklearn.linear_model import BayesianRidge, LogisticRegression
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo

METHODS = ["exact", "taylor", "hessian_free"]
ROWS = torch.tensor([[0.0, 0, 0], [1, 1, 2], [2, 2, 2], [3, 5, 4]])


def quadratic(x):
    return x[:, 0] ** 2 + x[:, 0] * x[:, 1] + x[:, 1] * x[:, 2]


def smooth_net(inputs=3):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(inputs, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2), nn.Softmax(-1)
    )


@pytest.mark.parametrize("method", METHODS)
def test_reference_values(method):
    a = torch.arange(4.0)
    result = iv.ace(quadratic, ROWS, feature=0, values=a, method=method)
    assert_close(result.expectation, (a**2 + 2 * a + 6.5)[:, None])
    assert_close(result.baseline, torch.tensor([12.5]))
    assert_close(result.effect, torch.tensor([[-6.0], [-3], [2], [9]]))


@pytest.mark.slow
@given(st.integers(1, 5), st.integers(2, 9), st.integers(0, 999), st.sampled_from([1, 3000, 10**8]))
@settings(max_examples=15, derandomize=True, deadline=None)
def test_the_methods_agree_on_quadratics_at_any_memory(width, count, seed, memory):
    torch.manual_seed(seed)
    square, linear = torch.randn(2, width, width).double(), torch.randn(width, 2).double()
    data = torch.randn(count, width).double() @ torch.randn(width, width).double()

    def f(x):
        return torch.einsum("ni,oij,nj->no", x, square, x) + x @ linear

    feature, values = seed % width, torch.tensor([-1.0, 0.5])
    expected = torch.stack(
        [f(data.index_fill(1, torch.tensor(feature), a)).mean(0) for a in values]
    )
    for method in METHODS:
        found = iv.ace(f, data, feature, values, method=method, memory=memory).expectation
        assert_close(found, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("closure", [False, True])
def test_second_order_methods_equal_the_hessian_formula(method, closure):
    net, data = smooth_net(), torch.randn(50, 3) * torch.tensor([1, 0.5, 2])
    before = zoo.state_of(net)
    f = (lambda x: net(x.float()) + torch.zeros(2).add_(1)) if closure else net
    found = iv.ace(f, data, 1, [0.7], method=method).expectation[0] - int(closure)
    assert zoo.state_of(net) == before
    net.double()
    mean, covariance = data.double().mean(0), data.double().T.cov(correction=0)
    mean[1], covariance[1], covariance[:, 1] = 0.7, 0, 0
    hessians = [torch.autograd.functional.hessian(lambda x, o=o: net(x)[o], mean) for o in (0, 1)]
    curvature = (torch.stack(hessians) * covariance).sum((1, 2)) / 2
    assert curvature.abs().min() > 1e-3
    assert_close(found, (net(mean) + curvature).float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("method", METHODS[1:])
def test_features_of_very_different_scales_all_count(method):
    data = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)).double()
    scale = torch.tensor([1, 1e-8, 1e8])
    found = iv.ace(lambda x: (x / scale).square().sum(1), data * scale, 0, [0.0], method=method)
    assert found.expectation.item() == pytest.approx(data[:, 1:].square().sum(1).mean().item())


@pytest.mark.parametrize("method", METHODS)
def test_batches_stay_within_the_memory_bound(method):
    net, sizes = smooth_net(30), []
    net[0].register_forward_hook(lambda module, args, output: sizes.append(args[0].nbytes))
    iv.ace(net, torch.randn(200, 30), 0, method=method, memory=100_000)
    assert 10 * 30 * 4 < max(sizes) < 50_000  # more than ten rows at a time


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [3, 21, 100])
def test_the_regressor_finds_a_quadratic(count, dtype):
    values = torch.linspace(0, 1, count)
    result = iv.ace(lambda x: 1 + 2 * x[:, 0] + 3 * x[:, 0] ** 2, ROWS.to(dtype), 0, values)
    assert result.degree.tolist() == [2]
    assert result.baseline.item() == pytest.approx(3)
    assert_close(result.fitted, result.effect)
    assert result.std.max() < 1e-4


def test_the_regressor_holds_at_a_high_degree_and_far_from_zero():
    def chebyshev(x):
        return torch.cos(18 * torch.acos((x[:, 0] - 1000).clamp(-1, 1)))

    result = iv.ace(chebyshev, ROWS.double(), 0, np.linspace(999, 1001, 101))
    assert result.degree.tolist() == [18]
    assert result.baseline.item() == pytest.approx(1 / (1 - 18**2))


def test_the_regressor_matches_scikit_learn_on_a_noisy_curve():
    a = np.linspace(-1, 1, 200)
    noisy = torch.tensor(5 + a - 2 * a**3 + 0.1 * np.random.default_rng(0).normal(size=200))
    result = iv.ace(
        lambda x: noisy[((x[:, 0] + 1) * 99.5).round().long().clamp(0, 199)], ROWS.double(), 0, a
    )
    assert result.degree.tolist() == [3]
    basis = (np.polynomial.legendre.legvander(a, 3) * np.sqrt([1, 3, 5, 7]))[:, 1:]
    peer = BayesianRidge().fit(basis, noisy)
    mean, std = peer.predict(basis, return_std=True)
    assert result.baseline.item() == pytest.approx(peer.intercept_, abs=1e-4)
    assert (result.fitted + result.baseline)[:, 0].numpy() == pytest.approx(mean, abs=1e-3)
    assert result.std[:, 0].numpy() == pytest.approx(std, rel=0.02)
    assert 0.9 < ((result.effect - result.fitted).abs() < 1.96 * result.std).float().mean() < 0.99


def test_the_baselines_range():
    def baseline(values, **options):
        return iv.ace(lambda x: x[:, 0], ROWS, 0, values, **options).baseline.item()

    found = [baseline(None), baseline([7]), baseline([0, 0.1, 1]), baseline([0], bounds=(2, 6))]
    assert found == pytest.approx([1.5, 1.5, 0.5, 4])


def test_all_features_and_names():
    class Frame(types.SimpleNamespace):
        def __array__(self, dtype=None, copy=None):
            return ROWS.numpy().astype(dtype)

    result = iv.ace(smooth_net(), Frame(columns=["a", "b", "c"]))
    assert (result.names, result.effect.shape, result.strength.shape) == (
        list("abc"),
        (3, 33, 2),
        (3, 2),
    )
    assert torch.equal(result["b"].effect, iv.ace(smooth_net(), ROWS, 1).effect)
    assert torch.equal(result[-1].effect, iv.ace(smooth_net(), ROWS, ["c"], names="abc").effect[0])
    assert result.values[:, -1].tolist() == [3, 5, 4]


def test_rows_with_more_axes_reach_the_function_in_shape():
    result = iv.ace(lambda x: 3 * x[:, 1, 0], torch.randn(9, 2, 4), values=[0, 1])
    assert result.strength[:, 0].tolist() == pytest.approx([0, 0, 0, 0, 3, 0, 0, 0])


@pytest.mark.parametrize("method", METHODS)
def test_binary_and_categorical_features(method):
    data = torch.tensor([[0.0, 0, 1, 0, 0, 2], [1, 1, 0, 1, 0, 4], [1, 5, 0, 0, 1, 6]])

    def f(x):
        return x[:, 0] * x[:, 5] + x[:, 1] ** 2 + x[:, 2:5] @ torch.tensor([10.0, 20, 60])

    result = iv.ace(f, data, categorical=[1, [2, 3, 4]], method=method)
    assert result.names == ["x0", "x1", "x2 / x3 / x4", "x5"]
    assert_close(result[0].effect[:, 0], torch.tensor([0.0, 4]))
    assert_close(result[1].effect[:, 0], torch.tensor([0.0, 1, 25]) - 26 / 3)
    assert_close(result[2].effect[:, 0], torch.tensor([-20.0, -10, 30]))
    with pytest.raises(iv.InputError, match="do not stack"):
        _ = result.effect


def test_integer_codes_reach_an_embedding():
    net = nn.Sequential(nn.Embedding.from_pretrained(torch.tensor([[1.0], [2], [6]])), nn.Flatten())
    codes = torch.tensor([[0, 1], [1, 1], [2, 0]])
    for data in (codes, codes.numpy()):
        assert iv.ace(net, data, 0, categorical=[0, 1]).effect.tolist() == [
            [-2, 0],
            [-1, 0],
            [3, 0],
        ]
    assert iv.ace(nn.Linear(2, 1), codes, 0, categorical=[0]).effect.shape == (3, 1)


def test_a_refused_function_keeps_its_batch_statistics():
    net = nn.BatchNorm1d(3)
    with pytest.raises(iv.InputError, match=r"net.eval\(\)"):
        iv.ace(lambda x: net(x), ROWS, 0)
    assert not net.running_mean.any()


def test_a_feature_that_float32_blurs_warns():
    with pytest.warns(UserWarning, match="Feature 1 of data varies too little"):
        iv.ace(quadratic, ROWS.numpy() + np.array([0, 1.7e9, 0]), 0)


def test_exact_takes_a_model_from_outside_torch():
    peer = LogisticRegression().fit(ROWS.numpy(), [0, 0, 1, 1])
    rows = ROWS.numpy().copy()
    rows[:, 2] = 1.5
    found = iv.ace(peer.predict_proba, ROWS.numpy(), 2, [1.5]).expectation[0]
    assert found.numpy() == pytest.approx(peer.predict_proba(rows).mean(0))


def test_individual_effect():
    with pytest.raises(iv.InputError, match="one row"):
        iv.individual_effect(quadratic, ROWS, 0, [0])
    for row in (ROWS[3], ROWS[3:], [3, 5, 4]):
        assert iv.individual_effect(quadratic, row, 0, [0, 3, 4]).tolist() == [[-24], [0], [12]]


@pytest.mark.parametrize("method", METHODS)
def test_a_module_runs_in_evaluation_mode_and_may_work_in_place(method):
    net, data = (
        nn.Sequential(nn.ELU(inplace=True), nn.Dropout(), nn.BatchNorm1d(3), smooth_net()),
        -ROWS,
    )
    found = iv.ace(net, data, 0, method=method).effect
    assert net.training
    assert torch.equal(data, -ROWS)
    assert torch.equal(found, iv.ace(net.eval(), data, 0, method=method).effect)


@pytest.mark.parametrize("method", METHODS[1:])
def test_kinks_get_a_warning(method):
    with pytest.warns(UserWarning, match="relu.*Use method='exact'"):
        iv.ace(zoo.mlp(), torch.randn(9, 6), 0, method=method)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.detach().sin(),
        lambda x: np.sin(x.numpy()),
        lambda x: x[:, 0] > 1,
        torch.no_grad()(quadratic),
    ],
)
@pytest.mark.filterwarnings("ignore:f uses gt")
def test_a_function_without_derivatives(f, method):
    with pytest.raises(iv.InputError, match="cannot be differentiated.*method='exact'"):
        iv.ace(f, ROWS, 0, method=method)


def test_a_backward_pass_without_a_derivative():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    with pytest.raises(iv.InputError, match="cannot be differentiated"):
        iv.ace(Square.apply, ROWS, 0, method="taylor")


def test_a_constant_feature():
    data = ROWS.index_fill(1, torch.tensor(1), 2)
    with pytest.raises(iv.InputError, match="x1 is constant in the data, at 2.*bounds="):
        iv.ace(quadratic, data)
    with pytest.warns(UserWarning, match="extrapolation"):
        assert iv.ace(quadratic, data, 1, bounds=(0, 2)).strength.item() == pytest.approx(7)
    for method in METHODS:  # another feature being constant is no trouble
        assert iv.ace(quadratic, data, 0, [1], method=method).expectation.item() == pytest.approx(7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"data": ROWS / ROWS[:, 1:2]},
            "NaN or infinite values in 1 rows, first in row 0, feature 0",
        ),
        ({"data": ROWS[0]}, r"\[rows, features\]"),
        ({"data": [["a"]]}, "array of numbers"),
        ({"feature": 3}, "no feature 3"),
        ({"feature": "x_1"}, "Did you mean 'x1'"),
        ({"feature": []}, "empty list"),
        ({"values": [float("nan")]}, "finite numbers"),
        ({"bounds": (1, 0)}, "low < high"),
        ({"method": "tailor"}, "Did you mean 'taylor'"),
        ({"names": ["a"]}, "1 names for 3"),
        ({"categorical": [[0, 1]]}, "not one-hot in row 0"),
        ({"categorical": [0], "feature": 0, "values": [0.5]}, "among the categories"),
        ({"f": lambda x: x.sum()}, "a row for each"),
        ({"f": lambda x: (x, x)}, "not tuple"),
        ({"f": lambda x: x.log()}, "NaN or infinite with x0 set to 0"),
        ({"f": lambda x: x - x.mean(0)}, "another output in another batch"),
        ({"f": lambda x: x.cumsum(0)}, "batch_first=True"),
        ({"f": lambda x: x + torch.randn_like(x)}, "deterministic"),
        ({"f": iv.IntervenableModel(zoo.mlp())}, "site_ace"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(iv.InputError, match=message):
        iv.ace(**{"f": quadratic, "data": ROWS, **options})
