"""The default weight on tasks that played no part in choosing it."""

from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes.causalgym import experiment, report, tasks
from recipes.equality import task as equality
from recipes.equality.experiment import BUDGETS, TEST, VALIDATION, TrainedNetwork
from recipes.runs import Row, Run

TASKS = "filler_gap_embed_3", "filler_gap_obj"


def on_equality(run: Run, seed: int) -> list[Row]:
    """Both relations at the first layer, each in half of the width, as in the paper's Table 1."""

    def fit(width: int, natural: bool) -> Row:
        model = TrainedNetwork(run, "decay", width, seed, "cpu").model
        budget = BUDGETS["default"]
        train, validation, test = equality.examples(
            "both", [budget.examples, VALIDATION, TEST], seed
        )
        start = iv.Rotation(width, {"left": width // 2, "right": width // 2}, seed=seed)
        trained = iv.train_das(
            model,
            iv.Alignment({equality.site(1): start}),
            train,
            validation=validation,
            epochs=budget.epochs,
            batch_size=budget.batch_size,
            lr=budget.lr,
            natural=natural,
            seed=seed,
            progress=False,
        )
        audit = iv.audit(model, trained, test, refit=False, batch_size=6400, progress=False)
        return {
            "width": width,
            "natural": natural,
            "iia": audit.iia,
            "divergence": max(audit.divergence.values()),
        }

    return [
        run.step(f"equality-{width}-{natural}", partial(fit, width, natural))
        for width in (16, 32)
        for natural in (False, True)
    ]


def on_causalgym(run: Run, folder: Path, seed: int) -> list[Row]:
    """CausalGym's odds by its own protocol: of the whole vector, plain DAS and natural DAS."""

    def odds(name: str, natural: bool) -> Row:
        tokenizer = AutoTokenizer.from_pretrained(report.PUBLISHED_MODEL)
        net = AutoModelForCausalLM.from_pretrained(report.PUBLISHED_MODEL, dtype="float32")
        task = tasks.Task(name, tasks.read(folder)[name], tokenizer.bos_token)
        model = iv.IntervenableModel(net, tokenizer=tokenizer)
        depth = net.config.num_hidden_layers
        study = experiment.Experiment(run, model, depth, task, experiment.Sizes(), seed)
        methods = ["das"] if natural else ["das", "full"]
        cells = study.cells("task", methods, natural=natural)
        return {method: experiment.overall(experiment.grid(cells, method)) for method in methods}

    rows = []
    for name in TASKS:
        plain, natural = (
            run.step(f"{name}-{is_natural}", partial(odds, name, is_natural))
            for is_natural in (False, True)
        )
        rows.append(
            {"task": name, "full": plain["full"], "das": plain["das"], "natural": natural["das"]}
        )
    return rows
