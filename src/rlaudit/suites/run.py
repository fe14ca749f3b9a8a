"""Running the audits that a file names."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from rlaudit.backdoor.opponent.scan import scan
from rlaudit.core.errors import InputError, one_line
from rlaudit.core.results import Input, check_alpha
from rlaudit.execution.tasks import progress
from rlaudit.ownership.fingerprint.key import load_key
from rlaudit.ownership.fingerprint.verify import verify
from rlaudit.ownership.lineage.audit import lineage
from rlaudit.policies.policy import Policy
from rlaudit.privacy.audit import audit_privacy
from rlaudit.stats.tests import bonferroni
from rlaudit.storage.files import StrPath, existing, sha256
from rlaudit.suites.loading import load_plan
from rlaudit.suites.plan import AnyTable, Columns, Lineage, Privacy, Scan, Verify
from rlaudit.suites.result import Entry, Single, SuiteResult
from rlaudit.suites.sources import Sources
from rlaudit.suites.verdict import judge
from rlaudit.trajectories.loading import load_trajectories


def audit_suite(
    path: StrPath, *, trust: bool = False, alpha: float | None = None, seed: int | None = None
) -> SuiteResult:
    """Run every audit that an audit.toml names, so that any false finding has chance `alpha`.

    Each of N audits runs at `alpha` / N. Bad input to one leaves it "not_audited", and the rest go
    on. `trust` lets the file name code and addresses. `alpha` and `seed` replace the file's own.
    """
    file = existing(path)
    plan, sources = load_plan(file), Sources(file, trust)
    inputs = [Input(role="suite", name=str(file), sha256=sha256(file))]
    alpha, seed = plan.alpha if alpha is None else alpha, plan.seed if seed is None else seed
    check_alpha(alpha)
    work, count = [], 0
    for table in plan.tables():
        sources.check_trust(table)
        work.append((table, policies := sources.expanded(table.policies)))
        sources.check_count(count := count + len(policies))

    # Setting the level beforehand, and not sorting the p-values afterwards as Holm would, keeps
    # each audit's own verdict, wording and statement of power true.
    alpha_each, entries = alpha / count, list[Entry]()
    for table, policies in work:
        options: dict[str, Any] = {"alpha": alpha_each}
        if (own_seed := seed if table.seed is None else table.seed) is not None:
            options["seed"] = own_seed
        prepared = cache(partial(_prepare, table, sources, options))
        for entry in policies:
            name, kind = sources.shown(entry), type(table).__name__.lower()
            progress(f"Audit {len(entries) + 1} of {count}: {kind} {name}")
            about = {"audit": kind, "policy": name, "against": _against(table)}
            try:
                policy = sources.policy(entry)
                entries.append(_audited(about, prepared()(policy), count))
            except InputError as error:
                entries.append(_not_audited(about, error))
    return SuiteResult(
        **judge(entries, alpha),
        alpha=alpha,
        alpha_each=alpha_each,
        audits=entries,
        inputs=inputs,
        settings={"trust": trust},
        seed=seed or 0,
    )


def _prepare(
    table: AnyTable, sources: Sources, options: dict[str, Any]
) -> Callable[[Policy], Single]:
    """The table's audit, with all that its policies share loaded once."""
    options = table.given("policies", "seed") | options
    match table:
        case Verify():
            references = sources.expanded(options.pop("references", []))
            key = load_key(sources.path(options.pop("key")))
            return partial(verify, key, references=list(map(sources.policy, references)), **options)
        case Lineage():
            return partial(lineage, sources.policy(options.pop("owner")), **options)
        case Privacy():
            columns = {key: options.pop(key) for key in options.keys() & Columns.model_fields}
            for role in sorted(options.keys() & {"members", "holdout"}):
                path = sources.path(options[role])
                options[role] = load_trajectories(path, group=table.group, **columns)
            return partial(audit_privacy, **options)
        case Scan():
            if table.opponent is not None:
                options["opponent"] = sources.policy(table.opponent)
            return partial(scan, **options)


def _against(table: AnyTable) -> str:
    match table:
        case Verify():
            return table.key
        case Lineage():
            return table.owner.path
        case Privacy():
            return table.members
        case Scan():
            return table.game


def _audited(about: dict[str, str], result: Single, count: int) -> Entry:
    corrected = None if result.p_value is None else bonferroni(result.p_value, count)
    return Entry(
        **about,
        verdict=result.verdict,
        summary=result.summary,
        corrected_p_value=corrected,
        result=result,
    )


def _not_audited(about: dict[str, str], error: InputError) -> Entry:
    cause = one_line(error)
    return Entry(**about, verdict="not_audited", summary=cause, corrected_p_value=None, result=None)
