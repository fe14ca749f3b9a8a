"""The study of watermarked data sets, as Markdown."""

from collections.abc import Sequence
from statistics import fmean, median

from rlaudit.stats.intervals import mean_interval
from rlaudit_studies.markdown import share, table
from rlaudit_studies.marks.data_sets.records import DataCaseRecord, DataMarksStudy, DataTrace


def tables(study: DataMarksStudy) -> str:
    records = study.cases
    parts = [_guilty_table(records), _cost_table(records), _innocent_table(records)]
    return "\n\n".join(filter(None, parts))


def _guilty_table(records: Sequence[DataCaseRecord]) -> str:
    kinds: dict[str, list[DataTrace]] = {}
    for trace in (x for record in records for x in record.traces if not x.innocent):
        kinds.setdefault(trace.suspect, []).append(trace)
    rows = []
    for kind, traces in kinds.items():
        scores = [trace.z or 0.0 for trace in traces]
        rows.append(
            [
                kind,
                share([trace.traced for trace in traces], [1] * len(traces)),
                str(sum(trace.verdict == "inconclusive" for trace in traces)),
                f"{min(scores):.1f} to {max(scores):.1f}",
                str(sum(trace.innocent_named for trace in traces)),
            ]
        )
    header = ["suspect", "traced", "inconclusive", "z", "innocent named"]
    return table("Suspects made from a licensee's data", header, rows)


def _cost_table(records: Sequence[DataCaseRecord]) -> str:
    rows = []
    for task in dict.fromkeys(record.task for record in records if record.task):
        pairs = [record for record in records if record.task == task]
        unmarked = fmean(fmean(pair.unmarked_returns) for pair in pairs)
        ratios = [
            1 + (fmean(pair.marked_returns) - fmean(pair.unmarked_returns)) / abs(unmarked)
            for pair in pairs
        ]
        low, high = mean_interval(ratios)
        kept = f"{fmean(ratios):.1%} ({low:.1%} to {high:.1%})"
        rows.append([task, str(len(pairs)), f"{unmarked:,.0f}", kept, f"{median(ratios):.1%}"])
    header = ["task", "pairs of clones", "return from unmarked data", "return kept", "median"]
    return table("Cost of a data set's watermark", header, rows)


def _innocent_table(records: Sequence[DataCaseRecord]) -> str:
    """Each key is one cluster, since its traces share their codes."""
    rows = []
    for name, is_policy in (("policies", True), ("data sets", False)):
        by_key = [
            [x for x in record.traces if x.innocent and x.suspect.startswith("policy") == is_policy]
            for record in records
        ]
        if by_key := [traces for traces in by_key if traces]:
            sizes = [len(traces) for traces in by_key]
            rows.append(
                [
                    name,
                    share([sum(x.innocent_slot_matched for x in key) for key in by_key], sizes),
                    str(sum(x.innocent_named for key in by_key for x in key)),
                    str(sum(x.verdict == "inconclusive" for key in by_key for x in key)),
                ]
            )
    header = ["innocent suspects", "any slot matched", "a licensee named", "inconclusive"]
    return table("Suspects made without any copy", header, rows)
