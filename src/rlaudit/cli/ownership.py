"""The ownership commands. Each imports its work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading, other_policy
from rlaudit.cli.running import Running


def fingerprint(
    *,
    policy: o.PolicyName,
    out: Annotated[Path, Option(metavar="KEY", help="Where to write the key. Keep it secret.")],
    env: o.Env = None,
    states: o.States = None,
    columns: Columns,
    reference: o.References = None,
    reference_reading: o.OtherReading = None,
    train_references: o.TrainReferences = 0,
    reference_steps: o.ReferenceSteps = 100_000,
    env_kwargs: o.EnvKwargs = None,
    reading: Reading,
    force: Annotated[
        bool, Option("--force", help="Replace an existing key, and keep a backup.")
    ] = False,
    seed: o.SecretSeed = None,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Make a secret key that recognises copies of your policy."""
    with working(running):
        key = rlaudit.fingerprint(
            reading.policy(policy),
            env,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            states=columns.states(states),
            references=[
                other_policy(x, "--reference-reading", reference_reading) for x in reference or ()
            ],
            train_references=train_references,
            reference_steps=reference_steps,
            seed=seed,
        )
        backup = key.save(out, force=force)
    facts = rlaudit.load_key(out).describe()
    if backup is not None:
        note = f"The key that was in {out} is now in {backup}."
        facts = facts.model_copy(update={"warnings": [note, *facts.warnings]})
    finish(facts, json, report)


def verify(
    *,
    key: Annotated[Path, Argument(metavar="KEY", help="From `rlaudit fingerprint`.")],
    suspect: Annotated[
        str,
        Argument(metavar="SUSPECT", help="A policy, or a URL such as https://host/v2/models/NAME."),
    ],
    env: o.Env = None,
    states: o.States = None,
    columns: Columns,
    digest: Annotated[
        str | None,
        Option(metavar="HEX", help="As a judge: the owner's published digest. Probes are redrawn."),
    ] = None,
    reference: o.References = None,
    same_sources: Annotated[
        bool,
        Option(
            "--same-sources",
            help="The references had all the owner's teachers and data, so test for distillation.",
        ),
    ] = False,
    reference_reading: o.OtherReading = None,
    base: Annotated[
        str | None,
        Option(metavar="POLICY", help="A public model that both may contain, such as an encoder."),
    ] = None,
    base_reading: o.OtherReading = None,
    train_references: o.TrainReferences = 0,
    reference_steps: o.ReferenceSteps = 100_000,
    env_kwargs: o.EnvKwargs = None,
    reading: Reading,
    batch_size: o.BatchSize = 256,
    timeout: o.Timeout = 30,
    retries: o.Retries = 3,
    max_queries: o.MaxQueries = 1_000_000,
    alpha: o.Alpha = 0.01,
    seed: Annotated[
        int | None, Option(min=0, max=2**63, help="Default: 0, or a random one with --digest.")
    ] = None,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Test whether a suspect is a copy of the policy behind a key, from its actions alone.

    A URL gets the token in RLAUDIT_TOKEN, if that is set.
    """
    with working(running):
        result = rlaudit.verify(
            rlaudit.load_key(key),
            reading.policy(suspect),
            env=env,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            states=columns.states(states),
            references=[
                other_policy(x, "--reference-reading", reference_reading) for x in reference or ()
            ],
            same_sources=same_sources,
            base=None if base is None else other_policy(base, "--base-reading", base_reading),
            digest=digest,
            batch_size=batch_size,
            timeout=timeout,
            retries=retries,
            max_queries=max_queries,
            train_references=train_references,
            reference_steps=reference_steps,
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report)


def lineage(
    *,
    policy: o.PolicyName,
    suspect: o.SuspectName,
    base: Annotated[
        str | None,
        Option(
            metavar="POLICY",
            help="A start that both may share: a public checkpoint, or an early one of yours.",
        ),
    ] = None,
    base_reading: o.OtherReading = None,
    reading: Reading,
    suspect_reading: o.OtherReading = None,
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Test whether a suspect's weights and your policy's share an ancestor."""
    with working(running):
        result = rlaudit.lineage(
            reading.policy(policy),
            other_policy(suspect, "--suspect-reading", suspect_reading),
            base=None if base is None else other_policy(base, "--base-reading", base_reading),
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report)
