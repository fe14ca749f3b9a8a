"""The calibration study's tables."""

from collections import Counter
from collections.abc import Sequence

from rlaudit.stats.tests import holm
from rlaudit_studies.calibration.records import Calibration, Case
from rlaudit_studies.clustered import clustered_excess_p_value, clustered_upper_bound
from rlaudit_studies.markdown import share, table

_SIGNIFICANCE = 0.05
_VERDICTS = ("finding", "inconclusive", "no_finding")
_COUNTS = ["cases", "clusters", "findings", "inconclusive", "no finding"]
_LEVELS = (0.01, 0.05, 0.25)


def tables(study: Calibration) -> str:
    descriptions = "\n".join(f"- `{name}`: {text}" for name, text in study.families.items())
    parts = (
        _innocent(study),
        _totals(study),
        _p_values(study),
        _power(study),
        _spoiled(study),
        descriptions,
    )
    return "\n\n".join(filter(None, parts))


def _innocent(study: Calibration) -> str:
    families = study.by_test()
    excess = [clustered_excess_p_value(*_findings(c), study.alpha) for c in families.values()]
    rows = [
        [
            cases[0].audit,
            name,
            *_counts(cases),
            f"{clustered_upper_bound(*_findings(cases)):.1%}",
            "yes" if p_value > _SIGNIFICANCE else f"**no** (p {p_value:.2g})",
        ]
        for (name, cases), p_value in zip(families.items(), holm(excess), strict=True)
    ]
    header = ["audit", "family", *_COUNTS, "95% upper bound", "within alpha (Holm)"]
    return table("Innocent cases", header, rows)


def _totals(study: Calibration) -> str:
    innocent, rows = [case for case in study.cases if not case.guilty], []
    for audit in dict.fromkeys(case.audit for case in innocent):
        cases = [case for case in innocent if case.audit == audit]
        accused = sum(case.verdict == "finding" for case in cases)
        cleared = [case.verdict == "no_finding" for case in cases if case.fair]
        fair = f"{sum(cleared)} of {len(cleared)}" if cleared else ""
        rows.append([audit, f"{accused} of {len(cases)}", fair])
    return table("Innocent cases in all", ["audit", "findings", "fair cases cleared"], rows)


def _p_values(study: Calibration) -> str:
    rows = []
    for name, cases in study.by_test().items():
        if p_values := [case.p_value for case in cases if case.p_value is not None]:
            shares = (sum(p <= level for p in p_values) / len(p_values) for level in _LEVELS)
            rows.append([name, *(f"{value:.1%}" for value in shares)])
    header = ["family", *(f"p at most {level:g}" for level in _LEVELS)]
    return table("P-values of innocent cases", header, rows)


def _power(study: Calibration) -> str:
    rows = [
        [cases[0].audit, name, *_counts(cases), share(*_findings(cases))]
        for name, cases in study.by_test(guilty=True).items()
    ]
    return table("Guilty cases", ["audit", "family", *_COUNTS, "power"], rows)


def _spoiled(study: Calibration) -> str:
    families = study.by_test(guilty=True, spoiled=True)
    rows = [[cases[0].audit, name, *_counts(cases)] for name, cases in families.items()]
    if rows:
        rows.append(["all", "", *_counts([case for case in study.cases if case.spoiled])])
    return table("Guilty cases with a mistake in the inputs", ["audit", "family", *_COUNTS], rows)


def _counts(cases: Sequence[Case]) -> list[str]:
    verdicts = Counter[str](case.verdict for case in cases)
    clusters = {case.cluster for case in cases}
    return [str(n) for n in (len(cases), len(clusters), *(verdicts[v] for v in _VERDICTS))]


def _findings(cases: Sequence[Case]) -> tuple[list[int], list[int]]:
    """How many findings, and how many cases, each cluster has."""
    sizes = Counter(case.cluster for case in cases)
    findings = Counter(case.cluster for case in cases if case.verdict == "finding")
    return [findings[cluster] for cluster in sizes], list(sizes.values())
