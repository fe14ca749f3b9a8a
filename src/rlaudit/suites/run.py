"""Running the audits that a file names."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from rlaudit.backdoor.audit import scan
from rlaudit.core.errors import InputError, one_line
from rlaudit.core.results import Input, check_alpha
from rlaudit.execution.tasks import progress
from rlaudit.ownership.fingerprint.key import load_key
from rlaudit.ownership.fingerprint.verify import Verifier
from rlaudit.ownership.lineage.audit import lineage
from rlaudit.ownership.marks.tracing import trace
from rlaudit.policies.loading import holds_log
from rlaudit.policies.policy import Policy
from rlaudit.privacy.audit import audit_privacy
from rlaudit.privacy.splits import labels_for, names_file
from rlaudit.safety.audit import check
from rlaudit.stats.tests import bonferroni
from rlaudit.storage.files import StrPath, existing, sha256
from rlaudit.suites.loading import load_plan
from rlaudit.suites.plan import (
    AnyAudit,
    Columns,
    Lineage,
    PolicyEntry,
    Privacy,
    Scan,
    Trace,
    Verify,
)
from rlaudit.suites.result import Entry, Single, SuiteResult
from rlaudit.suites.sources import Sources
from rlaudit.suites.verdict import near_miss, suite_verdict, tally
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories


def audit_suite(
    path: StrPath, *, trust: bool = False, alpha: float | None = None, seed: int | None = None
) -> SuiteResult:
    """Run every audit that an audit.toml names, so that any false finding has chance `alpha`.

    Each of N audits runs at `alpha` / N. Bad input to one leaves it "not_audited", and the rest go
    on.

    Args:
        path: The audit.toml. Paths in it are relative to its folder.
        trust: Whether the file may name code and addresses.
        alpha: Replaces the file's `alpha`, whose default is 0.01.
        seed: Replaces the `seed` at the top of the file.
    """
    file = existing(path)
    plan, sources = load_plan(file), Sources(file, trust)
    source = Input(role="suite", name=str(file), sha256=sha256(file))
    alpha, seed = plan.alpha if alpha is None else alpha, plan.seed if seed is None else seed
    check_alpha(alpha)
    checked = dict.fromkeys(
        (path, sources.path(table.baseline) if table.baseline else None)
        for table in plan.check
        for path in sources.files(table.paths)
    )
    sources.check_count(len(checked))
    work, count = [], 0
    for table in plan.tables():
        sources.check_trust(table)
        work.append((table, policies := sources.expanded(table.policies)))
        sources.check_count(count := count + len(policies))

    # Setting the level beforehand, and not sorting the p-values afterwards as Holm would, keeps
    # each audit's own verdict, wording and statement of power true.
    alpha_each = alpha / max(1, count)
    entries = [
        _entry("check", str(path), "", partial(check, path, baseline=baseline), count)
        for path, baseline in checked
    ]
    for table, policies in work:
        options: dict[str, Any] = {"alpha": alpha_each}
        if (own_seed := seed if table.seed is None else table.seed) is not None:
            options["seed"] = own_seed
        prepared = cache(partial(_prepare, table, sources, options))
        for policy in policies:
            name, kind = sources.shown(policy), type(table).__name__.lower()
            progress(f"Audit {len(entries) + 1} of {len(checked) + count}: {kind} {name}")
            audit = partial(_audit_policy, prepared, sources, table, policy)
            entries.append(_entry(kind, name, _against(table), audit, count))
    return _suite_result(entries, alpha, alpha_each, source, sources, seed or 0)


def _entry(kind: str, name: str, against: str, audit: Callable[[], Single], tests: int) -> Entry:
    entry = partial(Entry, audit=kind, policy=name, against=against)
    try:
        result = audit()
    except InputError as error:
        quotes = isinstance(error, _LogError)
        return entry(verdict="not_audited", summary=one_line(error), summary_may_quote_data=quotes)
    p_value = None if result.p_value is None else bonferroni(result.p_value, tests)
    return entry(
        verdict=result.verdict, summary=result.summary, corrected_p_value=p_value, result=result
    )


class _LogError(InputError):
    """A log could not be read. The message may quote its ids or its cells."""


def _load_log(path: StrPath, columns: dict[str, Any]) -> Trajectories:
    path = existing(path)
    try:
        return load_trajectories(path, observations_only=True, **columns)
    except InputError as error:
        raise _LogError(str(error)) from error


def _audit_policy(
    prepared: Callable[[], Callable[[Any], Single]],
    sources: Sources,
    table: AnyAudit,
    named: PolicyEntry,
) -> Single:
    path = sources.path(named.path)
    if isinstance(table, Trace) and sources.is_file(named.path) and holds_log(path):
        columns = {
            key: value for key, value in table.given().items() if key in Columns.model_fields
        }
        return prepared()(_load_log(path, columns))
    policy = sources.policy(named)  # first, so that a missing policy costs no other loading
    return prepared()(policy)


def _prepare(
    table: AnyAudit, sources: Sources, options: dict[str, Any]
) -> Callable[[Policy], Single]:
    """The table's audit, with all that its policies share loaded once."""
    options = table.given("policies", "seed") | options
    columns = {key: options.pop(key) for key in options.keys() & Columns.model_fields}
    if isinstance(table, Verify | Scan):
        if table.states is not None:
            options["states"] = _load_log(sources.path(table.states), columns)
        options["references"] = list(map(sources.policy, sources.expanded(table.references)))
    if isinstance(table, Verify | Lineage) and table.base is not None:
        options["base"] = sources.policy(table.base)
    match table:
        case Trace():
            return partial(trace, sources.path(options.pop("key")), **options)
        case Verify():
            return Verifier(load_key(sources.path(options.pop("key"))), **options)
        case Lineage():
            return partial(lineage, sources.policy(options.pop("owner")), **options)
        case Privacy():
            if table.split is not None and names_file(path := sources.path(table.split)):
                options["split"] = path
            group, labels = labels_for(options.get("split"), table.group)
            for role in sorted(options.keys() & {"members", "holdout", "data"}):
                path = sources.path(options[role])
                options[role] = load_trajectories(path, group=group, labels=labels, **columns)
            return partial(audit_privacy, **options)
        case Scan():
            if table.opponent is not None:
                options["opponent"] = sources.policy(table.opponent)
            return partial(scan, **options)


def _against(table: AnyAudit) -> str:
    match table:
        case Trace() | Verify():
            return table.key
        case Lineage():
            return table.owner.path
        case Privacy():
            return table.members or table.data or ""
        case Scan():
            return table.game or table.env or table.states or ""


def _suite_result(
    entries: list[Entry],
    alpha: float,
    alpha_each: float,
    source: Input,
    sources: Sources,
    seed: int,
) -> SuiteResult:
    verdicts = [entry.verdict for entry in entries]
    verdict, status = suite_verdict(verdicts)
    p_values = [e.corrected_p_value for e in entries if e.corrected_p_value is not None]
    tested = [entry.result for entry in entries if entry.result and entry.audit != "check"]
    exact = all(result.p_value_kind == "exact" for result in tested)
    unsafe = dict.fromkeys(
        w for result in tested for w in result.warnings if w in sources.file_warnings
    )
    power = "Each audit says what it could have seen. The more there are, the less that is."
    if verdict == "inconclusive":
        power = "Repair what was not audited, and do what each inconclusive audit asks for."
    return SuiteResult(
        verdict=verdict,
        status=status,
        summary=tally(verdicts),
        p_value=min(p_values, default=None),
        p_value_kind="exact" if exact else "approximate",
        null="The null hypothesis of every audit holds.",
        power=power,
        warnings=[*unsafe, *filter(None, (near_miss(entry, alpha) for entry in entries))],
        alpha=alpha,
        alpha_each=alpha_each,
        audits=entries,
        inputs=[source],
        settings={"trust": sources.trusted},
        seed=seed,
    )
