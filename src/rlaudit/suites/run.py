"""Running the audits that a file names."""

from collections.abc import Callable
from functools import partial

from rlaudit.core.errors import InputError, one_line
from rlaudit.core.results import Input, check_alpha
from rlaudit.execution.tasks import progress
from rlaudit.ownership.inventory.audit import inventory
from rlaudit.safety.audit import check
from rlaudit.stats.tests import bonferroni
from rlaudit.storage.files import StrPath, existing, sha256
from rlaudit.suites.auditor import LogError, TableAuditor
from rlaudit.suites.loading import load_plan
from rlaudit.suites.plan import AuditTable, PolicyEntry
from rlaudit.suites.result import Entry, SingleResult, SuiteResult
from rlaudit.suites.sources import Sources
from rlaudit.suites.verdict import correction_warning, suite_verdict, tally

_FILE_AUDITS: dict[str, Callable[..., SingleResult]] = {"check": check, "inventory": inventory}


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
    plan = load_plan(file)
    sources = Sources(file, trust)
    source = Input(role="suite", name=str(file), sha256=sha256(file))
    alpha = plan.alpha if alpha is None else alpha
    seed = plan.seed if seed is None else seed
    check_alpha(alpha)
    file_tables = [("check", table.paths, table.baseline) for table in plan.check]
    file_tables += [("inventory", table.folders, table.baseline) for table in plan.inventory]
    checked = dict.fromkeys(
        (kind, path, sources.path(baseline) if baseline else None)
        for kind, names, baseline in file_tables
        for path in sources.files(names)
    )
    sources.check_count(len(checked))
    work = []
    count = 0
    for kind, table in plan.tables():
        sources.check_trust(table)
        policies = sources.expanded(table.policies)
        if owner := getattr(table, "owner", None):  # A pattern may match the owner too.
            others = [x for x in policies if sources.path(x.path) != sources.path(owner.path)]
            policies = others or policies
        work.append((kind, table, policies))
        count += len(policies)
        sources.check_count(count)

    # Setting the level beforehand, and not sorting the p-values afterwards as Holm would, keeps
    # each audit's own verdict, wording and statement of power true.
    alpha_each = alpha / max(1, count)
    entries = [
        _entry(kind, str(path), "", partial(_FILE_AUDITS[kind], path, baseline=baseline), count)
        for kind, path, baseline in checked
    ]
    for kind, table, policies in work:
        auditor = TableAuditor(kind, table, sources, alpha_each, seed)
        for policy in policies:
            name = sources.shown(policy)
            progress(f"Audit {len(entries) + 1} of {len(checked) + count}: {kind} {name}")
            entries.append(_entry(kind, name, _against(table), partial(auditor, policy), count))
    return _suite_result(entries, alpha, alpha_each, source, sources, seed or 0)


def _entry(
    kind: str, name: str, against: str, audit: Callable[[], SingleResult], tests: int
) -> Entry:
    entry = partial(Entry, audit=kind, policy=name, against=against)
    try:
        result = audit()
    except InputError as error:
        quotes = isinstance(error, LogError)
        return entry(verdict="not_audited", summary=one_line(error), summary_may_quote_data=quotes)
    p_value = None if result.p_value is None else bonferroni(result.p_value, tests)
    return entry(
        verdict=result.verdict, summary=result.summary, corrected_p_value=p_value, result=result
    )


def _against(table: AuditTable) -> str:
    """What the policies are tested against, as the file names it."""
    for key in ("key", "owner", "members", "data", "game", "env", "states"):
        if value := getattr(table, key, None):
            return value.path if isinstance(value, PolicyEntry) else str(value)
    return ""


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
    tested = [entry.result for entry in entries if entry.result and entry.shares_alpha]
    exact = all(result.p_value_kind == "exact" for result in tested)
    unsafe = dict.fromkeys(
        w for result in tested for w in result.warnings if w in sources.file_warnings
    )
    power = "Each audit says what it could have seen. The more there are, the less that is."
    if verdict == "inconclusive":
        power = "Fix the errors that stopped any audits, and follow each inconclusive one's advice."
    return SuiteResult(
        verdict=verdict,
        status=status,
        summary=tally(verdicts),
        p_value=min(p_values, default=None),
        p_value_kind="exact" if exact else "approximate",
        null="The null hypothesis of every audit holds.",
        power=power,
        warnings=[*unsafe, *filter(None, (correction_warning(entry, alpha) for entry in entries))],
        alpha=alpha,
        alpha_each=alpha_each,
        audits=entries,
        inputs=[source],
        settings={"trust": sources.trusted},
        seed=seed,
    )
