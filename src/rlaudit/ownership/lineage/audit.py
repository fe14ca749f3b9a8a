"""The test on weights, of one suspect's file or of every policy in a folder."""

import os
from pathlib import Path

from rlaudit.core.errors import InputError, one_line
from rlaudit.core.results import Verdict
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.lineage import common_start, verdict
from rlaudit.ownership.lineage.comparison import Model
from rlaudit.ownership.lineage.evidence import Evidence, WeightComparison
from rlaudit.ownership.result import (
    ERROR_RATE,
    LineageResult,
    LineageSearchResult,
    SearchEntry,
    common_seed_warning,
)
from rlaudit.policies.discovery import find_policies, is_one_policy
from rlaudit.safety.result import display_path
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.ownership import LineageSettings
from rlaudit.stats.tests import bonferroni
from rlaudit.storage.files import expanded

_BASE_WARNING = "Two fine-tunes of one public checkpoint look like this too: see --base."


@with_settings(LineageSettings)
def lineage(settings: LineageSettings) -> LineageResult | LineageSearchResult:
    """Test whether the weights of `suspect` and of `policy` share an ancestor.

    With a `base`, test whether the suspect also carries what the owner's training added to that.
    If `suspect` is a folder of policies, each of its N policies is tested at `alpha` / N.
    """
    with single_threaded():
        owner = Model(settings.policy)
        base = None if settings.base is None else Model(settings.base, owner)
        suspect = settings.suspect
        if isinstance(suspect, str | os.PathLike) and os.path.isdir(folder := expanded(suspect)):
            found = find_policies(folder)
            if not is_one_policy(folder, found):
                return _search(owner, folder, found, base, settings)
        suspect = Model(suspect, owner)
        progress("Matching hidden units")
        evidence = WeightComparison(owner, suspect, base, settings.alpha, settings.seed).evidence
    return _result(evidence, {"owner": owner, "suspect": suspect, "base": base}, settings.seed)


def _result(evidence: Evidence, models: dict[str, Model | None], seed: int) -> LineageResult:
    thresholds = verdict.Thresholds()
    decision = verdict.decide(evidence, thresholds)
    is_finding = decision["verdict"] == "finding"
    origins = {role: model.origin for role, model in models.items() if model is not None}
    warnings = [warning for origin in origins.values() for warning in origin.warnings]
    if evidence.common_seed and not evidence.same_run:
        warnings.append(common_seed_warning(evidence.owner))
    if is_finding and evidence.base is None:
        warnings.append(_BASE_WARNING)
    return LineageResult(
        **decision,
        p_value=verdict.p_value(evidence, thresholds, is_finding),
        p_value_kind="approximate",
        error_rate=ERROR_RATE,
        null=verdict.null_hypothesis(evidence),
        alpha=evidence.alpha,
        same_order_p_value=evidence.same_order_p_value,
        any_order_p_value=evidence.any_order_p_value,
        similarities=() if evidence.obstacle else tuple(x.similarity for x in evidence.layers),
        parts=tuple(verdict.parts(evidence, thresholds)),
        needed_similarity=thresholds.min_similarity,
        drift=evidence.drift,
        allowed_drift=thresholds.max_drift,
        update=None if evidence.update is None else evidence.update.shared,
        warnings=warnings,
        inputs=[item for role, origin in origins.items() for item in origin.as_inputs(role)],
        settings={
            "permutations": common_start.PERMUTATIONS,
            "chance_agreements": common_start.CHANCE_AGREEMENTS,
            "compared": "tensors" if evidence.from_tensors else "graphs",
        },
        seed=seed,
    )


def _search(
    owner: Model, folder: Path, found: list[Path], base: Model | None, settings: LineageSettings
) -> LineageSearchResult:
    known = {"owner": owner} if base is None else {"owner": owner, "base": base}
    inputs = [item for role, model in known.items() for item in model.origin.as_inputs(role)]
    own_paths = {
        os.path.realpath(x) for m in known.values() for x in (m.origin.name, *m.origin.files)
    }
    paths = [path for path in found if os.path.realpath(path) not in own_paths]
    if not paths:
        raise InputError(f"{folder} holds no other policy that rlaudit knows. Check the path.")
    alpha_each = settings.alpha / len(paths)
    entries = []
    for number, path in enumerate(paths, 1):
        progress(f"Comparing policy {number:,} of {len(paths):,}")
        name = display_path(path.relative_to(folder))
        try:
            suspect = Model(path, owner)
            evidence = WeightComparison(owner, suspect, base, alpha_each, settings.seed).evidence
        except InputError as error:
            entries.append(SearchEntry(path=name, outcome="unreadable", summary=one_line(error)))
            continue
        inputs += suspect.origin.as_inputs("suspect")
        if evidence.obstacle and not evidence.shares_a_layer:
            entries.append(
                SearchEntry(path=name, outcome="incomparable", summary=evidence.obstacle)
            )
            continue
        result = _result(evidence, {}, settings.seed)
        p_value = None if result.p_value is None else bonferroni(result.p_value, len(paths))
        entries.append(
            SearchEntry(path=name, outcome=result.verdict, summary=result.summary, p_value=p_value)
        )
    overall, summary, power = _search_verdict(entries, owner.origin.name)
    warnings = [warning for model in known.values() for warning in model.origin.warnings]
    if overall == "finding" and base is None:
        warnings.append(_BASE_WARNING)
    return LineageSearchResult(
        verdict=overall,
        summary=summary,
        power=power,
        p_value=min((x.p_value for x in entries if x.p_value is not None), default=None),
        p_value_kind="approximate",
        error_rate=ERROR_RATE,
        null="Every policy in the folder was trained independently of the owner.",
        alpha=settings.alpha,
        alpha_each=alpha_each,
        policies=entries,
        warnings=warnings,
        inputs=inputs,
        settings={},
        seed=settings.seed,
    )


def _search_verdict(entries: list[SearchEntry], owner: str) -> tuple[Verdict, str, str]:
    """The verdict, its summary, and its limits or what would settle it."""
    outcomes = [entry.outcome for entry in entries]
    among = f"of {len(entries):,} in the folder"
    if findings := outcomes.count("finding"):
        noun, verb = ("policy", "shares") if findings == 1 else ("policies", "share")
        summary = f"{findings:,} {noun} {among} {verb} an ancestor with {owner}."
        return "finding", summary, "This does not show who copied whom, or that anyone did."
    if undecided := outcomes.count("inconclusive") + outcomes.count("unreadable"):
        summary = (
            f"No policy was shown to descend from {owner}, but {undecided:,} {among} could not be "
            "decided."
        )
        return (
            "inconclusive",
            summary,
            "Run `rlaudit lineage` on each of those, for what would settle it.",
        )
    if "no_finding" not in outcomes:
        summary = f"None of the policies in the folder has the layers of {owner} to compare."
        return "inconclusive", summary, "Compare their actions, with `rlaudit verify`."
    summary = (
        f"There is no evidence that the weights of any policy in the folder come from {owner}."
    )
    return (
        "no_finding",
        summary,
        "It cannot see a distillation, or a copy whose layers were all resized.",
    )
