from datetime import date

import pytest
from support import SAMPLES
from test_stored_formats import RECORDS

import rlaudit
from rlaudit.core.results import AuditResult
from rlaudit.reports.glossary import terms_in
from rlaudit.reports.view import view_of

AUDITS = [name for name, kind in RECORDS.items() if issubclass(kind, AuditResult)]


def sample(name):
    return RECORDS[name].model_validate_json((SAMPLES / f"{name}.json").read_text())


@pytest.mark.parametrize("name", AUDITS)
def test_each_verdict_of_each_audit_has_its_own_recommendation(name):
    verdicts = ("finding", "no_finding", "inconclusive")
    results = [sample(name).model_copy(update={"verdict": verdict}) for verdict in verdicts]
    assert len({view_of(result).recommendation for result in results} - {""}) == 3


def test_a_page_has_a_date_and_explains_only_the_terms_that_it_uses(tmp_path):
    started = date.today()
    rlaudit.write_report(sample("result-1-privacy"), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert str(started) in page or str(date.today()) in page
    assert "<dt>AUC</dt>" in page and "<dt>commitment</dt>" not in page


@pytest.mark.parametrize("low, outcome", [(0.49, "chosen"), (0.51, "a leak remains")])
def test_a_defence_that_still_leaks_is_not_shown_as_a_pass(low, outcome):
    result = sample("result-1-defences")
    original, chosen = result.defences
    chosen = chosen.model_copy(update={"auc": 0.65, "auc_interval": (low, 0.8)})
    view = view_of(result.model_copy(update={"defences": [original, chosen]}))
    assert view.outcome == outcome
    assert ("65% of the time" in view.recommendation) == (low > 0.5)
    assert view.colour != "no_finding"


def test_a_member_of_a_family_is_not_explained_as_training_data():
    assert "member" not in terms_in("Families do not show which member came first.")
    assert "member" in terms_in("The members score higher than the holdout.")
