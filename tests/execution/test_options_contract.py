"""Every function that runs a dataset takes the same options, and none changes its result."""

import inspect

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.training.checkpoint import TrainingDirectory
from tests.support.analyses import ANALYSES, EXAMPLES, TRAININGS


def numbers_of(result):
    if isinstance(result, iv.Intervention):
        return result.state_dict()
    if isinstance(result, list):
        return [EXAMPLES.index(example) for example in result]
    if isinstance(result, dict):
        return result
    return torch.tensor(sorted(row["value"] for row in result.rows))


def test_every_function_that_batches_a_model_s_examples_is_listed():
    functions = {name: getattr(iv, name) for name in iv.__all__}
    functions |= {f"Circuit.{name}": getattr(iv.Circuit, name) for name in ("curve", "evaluate")}
    signatures = {
        name: inspect.signature(function).parameters
        for name, function in functions.items()
        if inspect.isfunction(function)
    }
    batching = {
        name
        for name, parameters in signatures.items()
        if "batch_size" in parameters
        and "model" in parameters
        and parameters["model"].annotation is iv.IntervenableModel
    }
    assert batching == ANALYSES.keys()


@pytest.mark.parametrize("name", ANALYSES)
def test_the_run_options_change_no_result(name, capsys):
    run, cache = ANALYSES[name], iv.Cache()
    plain = numbers_of(run(replay=False, progress=False))
    for _ in range(2):  # the second call starts from what the first has cached
        tuned = numbers_of(run(cache=cache, budget=iv.Budget(host=1e9), progress=False))
        assert_close(tuned, plain, atol=1e-4, rtol=1e-4)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["evaluate", "patch", "sweep_das", "sweep_steering", "train_das"])
def test_a_shared_cache_is_filled(name):
    cache = iv.Cache()
    ANALYSES[name](cache=cache, progress=False)
    assert cache.nbytes > 0


@pytest.mark.parametrize("name", ANALYSES)
def test_a_wrong_keyword_or_value_is_named(name):
    for typed, meant in [("progres", "progress"), ("batchsize", "batch_size")]:
        with pytest.raises(TypeError, match=f"no keyword '{typed}'. Did you mean '{meant}'"):
            ANALYSES[name](**{typed: 1})
    with pytest.raises(iv.InputError, match="cache must be an iv.Cache"):
        ANALYSES[name](cache=True)


def test_a_keyword_that_is_like_no_other_gets_the_list():
    with pytest.raises(iv.InputError, match="patch_tokens has no keyword 'measure'.* metric,"):
        ANALYSES["patch_tokens"](measure="kl")


@pytest.mark.parametrize("name", TRAININGS)
def test_the_training_options(name):
    options = {"epochs": 2, "schedule": "cosine", "warmup": 0.1, "shuffle": False}
    options |= {"validation": EXAMPLES[:4], "loss": "logit_difference", "progress": False}
    result = TRAININGS[name](optimizer=torch.optim.SGD, distributed=False, **options)
    fit = result.fit() if isinstance(result, iv.Sweep) else result
    assert [row["epoch"] for row in fit.history] == [1, 2]
    assert all(row["val_loss"] == pytest.approx(-row["val_value"]) for row in fit.history)


def test_das_resumes_from_its_folder(tmp_path, monkeypatch):
    options = {"epochs": 3, "progress": False}
    whole, save = TRAININGS["train_das"](**options), TrainingDirectory.save
    saved_epochs = []

    def save_and_stop_once(directory, state):
        save(directory, state)
        saved_epochs.append(len(state.history))
        if saved_epochs == [1]:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrainingDirectory, "save", save_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        TRAININGS["train_das"](out=tmp_path, **options)
    resumed = TRAININGS["train_das"](out=tmp_path, **options)
    assert saved_epochs == [1, 2, 3]
    assert resumed.history == whole.history
    assert_close(resumed.alignment.state_dict(), whole.alignment.state_dict())


@pytest.mark.parametrize("option", [{"patience": 1}, {"out": "folder"}, {"distributed": True}])
def test_training_the_model_refuses_what_it_cannot_do(option):
    with pytest.raises(iv.InputError, match=f"cannot take {next(iter(option))}="):
        TRAININGS["train_iit"](**option)
