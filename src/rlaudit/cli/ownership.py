"""The ownership commands. Each imports its work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.output import check_out, finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running


def fingerprint(
    *,
    policy: o.PolicyName,
    out: Annotated[Path, Option(metavar="KEY", help="Where to write the key. Keep it secret.")],
    env: o.Env = None,
    reference: o.References = None,
    train_references: o.TrainReferences = 0,
    reference_steps: o.ReferenceSteps = 100_000,
    env_kwargs: o.EnvKwargs = None,
    reading: Reading,
    force: Annotated[bool, Option("--force", help="Overwrite an existing key.")] = False,
    alpha: o.Alpha = 0.01,
    seed: o.SecretSeed = None,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Make a secret key that recognises copies of your policy."""
    from rlaudit.policies.loading import named_policy

    with working(running, report):
        check_out(out, report, force=force)
        key = rlaudit.fingerprint(
            reading.policy(policy),
            env,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            references=[named_policy(name) for name in reference or ()],
            train_references=train_references,
            reference_steps=reference_steps,
            alpha=alpha,
            seed=seed,
        )
        key.save(out, force=force)
    finish(rlaudit.load_key(out).describe(), json, report)


def verify(
    *,
    key: Annotated[Path, Argument(metavar="KEY", help="From `rlaudit fingerprint`.")],
    suspect: o.SuspectName,
    env: o.Env = None,
    digest: Annotated[
        str | None,
        Option(metavar="HEX", help="As a judge: the owner's published digest. Probes are redrawn."),
    ] = None,
    reference: o.References = None,
    train_references: o.TrainReferences = 0,
    reference_steps: o.ReferenceSteps = 100_000,
    env_kwargs: o.EnvKwargs = None,
    reading: Reading,
    alpha: o.Alpha = 0.01,
    seed: Annotated[
        int | None, Option(min=0, max=2**63, help="Default: 0, or a random one with --digest.")
    ] = None,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Test whether a suspect is a copy of the policy behind a key, from its actions alone."""
    from rlaudit.policies.loading import named_policy

    with working(running, report):
        result = rlaudit.verify(
            rlaudit.load_key(key),
            reading.policy(suspect),
            env=env,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            references=[named_policy(name) for name in reference or ()],
            digest=digest,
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
    reading: Reading,
    suspect_normalize: o.Normalize = None,
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Test whether a suspect's weights descend from your policy's."""
    from rlaudit.policies.loading import named_policy

    with working(running, report):
        result = rlaudit.lineage(
            reading.policy(policy),
            named_policy(suspect, normalize=suspect_normalize),
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report)
