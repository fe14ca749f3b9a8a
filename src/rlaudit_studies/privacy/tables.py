"""The privacy study as Markdown tables. Intervals are 95%, over seeds."""

from collections.abc import Iterable, Sequence
from statistics import mean

from rlaudit.privacy.result import Decisions, Defence
from rlaudit.stats.intervals import mean_interval, proportion_interval
from rlaudit_studies.markdown import Row, table
from rlaudit_studies.privacy.fair import Audited, InnocentRecord
from rlaudit_studies.privacy.hospital import HospitalRecord
from rlaudit_studies.privacy.paper import SPLITS, PaperRecord
from rlaudit_studies.privacy.sepsis import Estimated
from rlaudit_studies.privacy.study import Study

_ATTACKS = ("paired", "lira", "rmia", "gradient", "critic")


def tables(study: Study) -> str:
    audits = [*zip(*(record.audits for record in study.fair), strict=True)]
    learners: dict[str, list[Audited]] = {}
    for audit in (audit for record in study.learners for audit in record.audits):
        learners.setdefault(audit.target, []).append(audit)
    defences = zip(*(record.defences.defences for record in study.fair), strict=True)
    parts = [
        table(
            "Leakage under a random split",
            [
                "target",
                "return",
                "attacker has",
                "AUC",
                "found at 1% false",
                "batches right",
                *_ATTACKS,
            ],
            [_audit(repeats) for repeats in audits],
        ),
        table(
            "Leakage of each kind of learner",
            [
                "target",
                "return",
                "members, held out",
                "verdict",
                "AUC",
                "found at 1% false",
                "paired",
                "own loss",
            ],
            [_learner(audit) for repeats in learners.values() for audit in repeats],
        ),
        table(
            "Defences of the clone",
            ["defence", "AUC", "return kept", "highest lower bound on epsilon"],
            [_defence(repeats) for repeats in defences],
        ),
        table(
            "Defences of a hospital's policy",
            ["patients", "defence", "AUC", "agreement", "kept", "members needed"],
            [row for record in study.hospital for row in _hospital(record)],
        ),
        table(
            "Off-policy estimates on ICU-Sepsis",
            [
                "policy",
                "true return",
                "mean estimate",
                "half an interval",
                "intervals that hold it",
            ],
            [_sepsis(row) for record in study.sepsis for row in record.policies],
        ),
        table(
            "Policies that saw neither set",
            ["holdout from", "finding", "inconclusive", "no finding"],
            _innocents(study.innocent),
        ),
        table(
            "Accuracy of the paper's attack",
            ["task", "variant", "seeds", "return"]
            + [f"{split}: {mode}" for split in SPLITS for mode in ("one", "batches")],
            _paper(study.paper),
        ),
        *(f"Warning: {warning}" for warning in study.warnings),
    ]
    return "\n\n".join(part for part in parts if part)


def _mean_and_interval(values: Iterable[float]) -> str:
    if len(sample := list(values)) == 1:
        return f"{sample[0]:.3f}"
    low, high = mean_interval(sample)
    return f"{mean(sample):.3f} ± {(high - low) / 2:.3f}"


def _audit(repeats: Sequence[Audited]) -> Row:
    results = [audit.result for audit in repeats]
    batches = [result.batches for result in results if result.batches]
    found = [result.rates[0].tpr for result in results if result.rates[0].tpr is not None]
    right = sum(b.members_found + b.holdout - b.holdout_flagged for b in batches)
    others = [[r.auc_by_attack[a] for r in results if a in r.auc_by_attack] for a in _ATTACKS]
    return [
        repeats[0].target,
        f"{mean(audit.mean_return or 0 for audit in repeats):.0f}",
        results[0].threat,
        _mean_and_interval(result.auc for result in results),
        _mean_and_interval(found) if found else "",
        f"{right} of {sum(b.members + b.holdout for b in batches)}, with "
        f"{sum(b.members_found for b in batches)} of {sum(b.members for b in batches)} used ones",
        *(f"{mean(areas):.3f}" if areas else "" for areas in others),
    ]


def _learner(audit: Audited) -> Row:
    result = audit.result
    rate = result.rates[0].tpr
    others = (result.auc_by_attack.get(name) for name in ("paired", "own loss"))
    return [
        audit.target,
        "" if audit.mean_return is None else f"{audit.mean_return:.0f}",
        f"{result.members}, {result.holdout}",
        result.verdict.replace("_", " "),
        "{:.3f} ({:.3f} to {:.3f})".format(result.auc, *result.auc_interval),
        "" if rate is None else f"{rate:.1%}",
        *("" if area is None else f"{area:.3f}" for area in others),
    ]


def _sepsis(row: Estimated) -> Row:
    made = [estimate for estimate in row.estimates if estimate]
    held = sum(x.interval[0] <= row.true_return <= x.interval[1] for x in made)
    return [
        row.policy,
        f"{row.true_return:.3f}",
        _mean_and_interval(x.value for x in made),
        f"{mean(x.interval[1] - x.interval[0] for x in made) / 2:.3f}",
        f"{held} of {len(row.estimates)}",
    ]


def _defence(repeats: Sequence[Defence]) -> Row:
    bounds = [row.epsilon_lower_bound for row in repeats if row.epsilon_lower_bound is not None]
    return [
        repeats[0].name,
        _mean_and_interval(row.auc for row in repeats),
        _mean_and_interval(row.kept for row in repeats),
        f"{max(bounds):.2f}" if bounds else "",
    ]


def _hospital(record: HospitalRecord) -> list[Row]:
    result = record.defences
    return [
        [
            str(record.patients),
            f"{row.name} (chosen)" if row.name == result.chosen else row.name,
            "{:.3f} ({:.3f} to {:.3f})".format(row.auc, *row.auc_interval),
            f"{row.held_out.value:.3f}" if row.held_out else "",
            f"{row.kept:.0%}",
            str(result.members_needed or "") if row.name == "none" else "",
        ]
        for row in result.defences
    ]


def _innocents(records: Sequence[InnocentRecord]) -> list[Row]:
    """Each audit has its own policy and its own draw of both sets, so each counts as a trial."""
    rows: list[Row] = []
    for name in records[0].verdicts if records else ():
        verdicts = [verdict for record in records for verdict in record.verdicts[name]]
        flagged = verdicts.count("finding")
        low, high = proportion_interval(flagged, len(verdicts))
        counts = (str(verdicts.count(verdict)) for verdict in ("inconclusive", "no_finding"))
        rows.append([name, f"{flagged} of {len(verdicts)} ({low:.1%} to {high:.1%})", *counts])
    return rows


def _paper(records: Sequence[PaperRecord]) -> list[Row]:
    def middle(sweep: list[Decisions]) -> Decisions:
        return sweep[len(sweep) // 2]

    rows: list[Row] = []
    for task, name in dict.fromkeys((r.task, v.name) for r in records for v in r.variants):
        own = [record for record in records if record.task == task]
        returns = [record.returns[name] for record in own if name in record.returns]
        cells = []
        for split in SPLITS:
            runs = [
                v.metrics for r in own for v in r.variants if (v.name, v.split) == (name, split)
            ]
            batches = [middle(run.collective) for run in runs]
            right = round(sum(b.accuracy * b.count for b in batches))
            cells += [
                _mean_and_interval(middle(run.individual).accuracy for run in runs),
                f"{right} of {sum(b.count for b in batches)}",
            ]
        rows.append([task, name, str(len(runs)), f"{mean(returns):.0f}" if returns else "", *cells])
    return rows
