"""The privacy commands. Each imports its work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running

Members = Annotated[
    Path | None, Option(metavar="DATA", help="Trajectories that it was trained on.")
]
Holdout = Annotated[
    Path | None, Option(metavar="DATA", help="Others from the same source, which it never saw.")
]
Data = Annotated[
    Path | None, Option("--data", metavar="DATA", help="All the trajectories; give --split too.")
]
SplitName = Annotated[
    str | None,
    Option(
        "--split", metavar="SPLIT", help="What `rlaudit split` wrote, a column, or a list of ids."
    ),
]
Group = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="The person who made each trajectory; each then counts once. Give 'none' if every "
        "trajectory is a different person's.",
    ),
]
RandomSplit = Annotated[
    bool, Option("--random-split", help="State that the two sets were split at random.")
]
RecipeName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="How to train shadows: imitation, bcq, td3+bc, discrete-bcq, discrete-cql, "
        "dp-sgd:EPSILON or module:function.",
    ),
]
RecipeSteps = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Gradient steps of a built-in recipe. Default: 3000."),
]


def split(
    *,
    data: Annotated[Path, Argument(metavar="DATA", help="All the trajectories.")],
    out: Annotated[Path, Option(metavar="SPLIT", help="Where to save the split, as JSON.")],
    group: Group = None,
    holdout_share: Annotated[float, Option(help="The chance of being held out.")] = 0.5,
    force: Annotated[bool, Option("--force", help="Overwrite an existing split.")] = False,
    columns: Columns,
    seed: Annotated[int | None, Option(min=0, max=2**63, help="Default: a new one.")] = None,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Flip a coin for each episode or person before training, for an exact privacy audit."""

    from rlaudit.privacy.splits import group_column

    with working(running):
        described = columns != Columns(encoding=columns.encoding)
        drawn = rlaudit.split(
            columns.trajectories(data, group_column(group)) if described else data,
            encoding=columns.encoding,
            group=group,
            holdout_share=holdout_share,
            out=out,
            force=force,
            seed=seed,
        )
    finish(drawn, json, report)


def _sets(
    columns: Columns, group: str | None, split: str | None, **paths: Path | None
) -> dict[str, Any]:
    """The keywords that give the data, read with the labels that the split needs."""
    from rlaudit.privacy.splits import labels_for

    group, labels = labels_for(split, group)
    given = {role: path for role, path in paths.items() if path is not None}
    loaded = {role: columns.trajectories(x, group, labels=labels) for role, x in given.items()}
    return {**loaded, "split": split}


def privacy(
    *,
    policy: o.PolicyName,
    data: Data = None,
    split: SplitName = None,
    members: Members = None,
    holdout: Holdout = None,
    env: o.Env = None,
    group: Group = None,
    random_split: RandomSplit = False,
    threat: Annotated[
        Literal["weights", "query", "watch"] | None,
        Option(help="What the attacker has. Default: weights, or query if the policy is code."),
    ] = None,
    attack: Annotated[
        Literal["combined", "paired", "lira", "rmia", "paper"],
        Option(help="Which attack gives the verdict."),
    ] = "combined",
    recipe: RecipeName = None,
    recipe_steps: RecipeSteps = None,
    shadows: Annotated[int, Option(metavar="N", help="How many to train; an even number.")] = 4,
    batch_size: Annotated[int, Option(metavar="N", help="For the test of whole batches.")] = 50,
    max_queries: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The most observations to send to code or a URL."),
    ] = None,
    env_kwargs: o.EnvKwargs = None,
    columns: Columns,
    reading: Reading,
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    show_ids: o.ShowIds = False,
    running: Running,
) -> None:
    """Test whether a policy gives away which trajectories it was trained on."""

    with working(running):
        result = rlaudit.audit_privacy(
            reading.policy(policy),
            **_sets(columns, group, split, members=members, holdout=holdout, data=data),
            env=env,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            group=group,
            random_split=random_split,
            threat=threat,
            attack=attack,
            recipe=recipe,
            recipe_steps=recipe_steps,
            shadows=shadows,
            batch_size=batch_size,
            max_queries=max_queries,
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report, show_ids=show_ids)


def defend(
    *,
    policy: o.PolicyName,
    data: Data = None,
    split: SplitName = None,
    members: Members = None,
    holdout: Holdout = None,
    env: o.Env = None,
    defence: Annotated[
        list[str] | None,
        Option(
            metavar="KIND:N",
            help="early-stopping:SHARE, smaller-model:WIDTH, distillation:WIDTH or dp-sgd:EPSILON. "
            "Repeatable.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="POLICY", help="Where to save the best: .onnx, .pt or any name."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Overwrite an existing policy.")] = False,
    unchecked: Annotated[
        bool,
        Option("--unchecked", help="Save a policy even if part of its test could not be made."),
    ] = False,
    group: Group = None,
    random_split: RandomSplit = False,
    recipe: RecipeName = None,
    recipe_steps: RecipeSteps = None,
    env_kwargs: o.EnvKwargs = None,
    columns: Columns,
    reading: Reading,
    seed: o.SecretSeed = None,
    json: o.Json = False,
    report: o.Report = None,
    show_ids: o.ShowIds = False,
    running: Running,
) -> None:
    """Compare defences by leakage and usefulness, and save the best. Status 3 if none passes."""
    from rlaudit.policies.writing import check_destination, source_files, write_policy

    with working(running):
        original = reading.policy(policy)
        if out is not None:
            check_destination(None, out, inputs=source_files(original))
        defended = rlaudit.defend(
            original,
            **_sets(columns, group, split, members=members, holdout=holdout, data=data),
            env=env,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            defences=defence or (),
            group=group,
            random_split=random_split,
            recipe=recipe,
            recipe_steps=recipe_steps,
            unchecked=unchecked,
            seed=seed,
        )
        chosen = defended.result.chosen
        if out is not None and chosen is not None:
            write_policy(defended.policies[chosen], out, force=force, inputs=source_files(original))
    finish(defended.result, json, report, status=3 if chosen is None else 0, show_ids=show_ids)
