"""The privacy commands. Each imports its work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import check_out, finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running

_HOLDOUT = "Others from the same source, which it never saw."

Members = Annotated[Path, Option(metavar="DATA", help="Trajectories that it was trained on.")]
Group = Annotated[
    str | None, Option(metavar="COLUMN", help="Who made each trajectory; each counts once.")
]
RandomSplit = Annotated[
    bool, Option("--random-split", help="State that the two sets were split at random.")
]
RecipeName = Annotated[
    str | None,
    Option(metavar="NAME", help="How to train shadows: imitation, bcq, td3+bc or module:function."),
]
RecipeSteps = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Gradient steps of a built-in recipe. Default: 3000."),
]


def privacy(
    *,
    policy: o.PolicyName,
    members: Members,
    holdout: Annotated[Path | None, Option(metavar="DATA", help=_HOLDOUT)] = None,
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
    env_kwargs: o.EnvKwargs = None,
    columns: Columns,
    reading: Reading,
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Test whether a policy gives away which trajectories it was trained on."""

    with working(running, report):
        result = rlaudit.audit_privacy(
            reading.policy(policy),
            columns.trajectories(members, group),
            None if holdout is None else columns.trajectories(holdout, group),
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
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report)


def defend(
    *,
    policy: o.PolicyName,
    members: Members,
    holdout: Annotated[Path, Option(metavar="DATA", help=_HOLDOUT)],
    env: o.Env = None,
    defence: Annotated[
        list[str] | None,
        Option(
            metavar="KIND:N",
            help="early-stopping:SHARE, distillation:WIDTH or dp-sgd:EPSILON. Repeatable.",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="POLICY", help="Where to save the chosen defence's policy.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Overwrite an existing policy.")] = False,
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
    running: Running,
) -> None:
    """Compare defences by leakage and return, and save the best. Status 3 if none will do."""

    with working(running, report):
        if out is not None:
            check_out(out, report, force=force)
        defended = rlaudit.defend(
            reading.policy(policy),
            columns.trajectories(members, group),
            columns.trajectories(holdout, group),
            env=env,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            defences=defence or (),
            group=group,
            random_split=random_split,
            recipe=recipe,
            recipe_steps=recipe_steps,
            seed=seed,
        )
        chosen = defended.result.chosen
        if out is not None and chosen is not None:
            rlaudit.save_policy(defended.policies[chosen], out, force=force)
    settled = chosen is not None and defended.result.blind.passed
    finish(defended.result, json, report, status=0 if settled else 3)
