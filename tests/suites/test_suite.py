import inspect
import json
import os
import re
import shutil
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import SAMPLES, box, random_network, save_flat

import rlaudit
from rlaudit.policies.edits import prune
from rlaudit.reports.model_card import markdown
from rlaudit.suites import auditor, run
from rlaudit.suites.loading import load_plan
from rlaudit.suites.result import SuiteResult

LINEAGE = '[[lineage]]\nowner = "owner"\npolicies = {}\n'


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A key with its owner and a copy, and strangers to them."""
    folder = tmp_path_factory.mktemp("models")
    key = rlaudit.load_key(shutil.copy(SAMPLES / "key-1.safetensors", folder / "key"))
    rlaudit.save_policy(key.owner, folder / "keyed")
    owner = random_network(box(4), Discrete(2), 0, hidden=(12, 12))
    rlaudit.save_policy(owner, folder / "owner")
    rlaudit.save_policy(prune(owner, 0.1), folder / "copy")
    for seed in (1, 2):
        stranger = random_network(box(4), Discrete(2), seed, hidden=(12, 12))
        rlaudit.save_policy(stranger, folder / f"stranger-{seed}")
    rlaudit.save_policy(random_network(box(4), Discrete(2), 3, hidden=(5,)), folder / "narrow")
    (folder / "notes").write_bytes(bytes(range(256)))
    return folder


@pytest.fixture
def folder(models, tmp_path, monkeypatch):
    """The suite lies in a folder of its own, so that names are not relative by accident."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(models, "project"))


@pytest.fixture
def audit(cli, folder):
    def invoke(text, *flags):
        (folder / "audit.toml").write_text(text)
        return cli("audit", folder / "audit.toml", "--workers", 1, *flags)

    return invoke


def verdicts(out):
    return {Path(entry["policy"]).name: entry["verdict"] for entry in json.loads(out)["audits"]}


def test_every_kind_of_audit_runs_at_its_share_of_alpha_and_equals_its_own_result(audit, folder):
    rng = np.random.default_rng(0)
    for name in ("members", "holdout"):
        steps = [(rng.uniform(-1, 1, (5, 4)), rng.integers(2, size=5)) for _ in range(12)]
        save_flat(folder / name, [rlaudit.Trajectory(*s, np.zeros(5)) for s in steps])
    text = """
        alpha = 0.2
        seed = 7
        [verify]
        key = "key"
        policy = "keyed"
        [[lineage]]
        owner = "owner"
        policies = ["stranger-*", "stranger-1"]
        [[privacy]]
        policy = {path = "owner"}
        members = "members.npz"
        holdout = "holdout.npz"
        random-split = true
        recipe_steps = 3
        seed = 8
    """
    status, out, _ = audit(text, "--json")
    suite = SuiteResult.model_validate_json(out)
    assert (status, suite.verdict, suite.alpha_each) == (1, "finding", 0.05)
    sets = folder / "members.npz", folder / "holdout.npz"
    alone = [
        rlaudit.verify(folder / "key", folder / "keyed", alpha=0.05, seed=7),
        rlaudit.lineage(folder / "owner", folder / "stranger-1", alpha=0.05, seed=7),
        rlaudit.lineage(folder / "owner", folder / "stranger-2", alpha=0.05, seed=7),
        rlaudit.audit_privacy(
            folder / "owner", *sets, random_split=True, recipe_steps=3, alpha=0.05, seed=8
        ),
    ]
    assert [e.result.to_json() for e in suite.audits] == [result.to_json() for result in alone]
    assert [e.corrected_p_value for e in suite.audits] == [min(1, 4 * r.p_value) for r in alone]
    assert suite.p_value == min(entry.corrected_p_value for entry in suite.audits)


def test_a_scan_is_given_its_tables_options(audit, folder, monkeypatch):
    """A real scan takes too long to repeat here."""
    sample = (SAMPLES / "result-1-backdoor.json").read_text()
    calls = []

    def scan(*arguments, **options):
        calls.append(inspect.signature(rlaudit.scan).bind(*arguments, **options).arguments)
        return rlaudit.backdoor.result.ScanResult.model_validate_json(sample)

    monkeypatch.setitem(auditor._FUNCTIONS, "scan", scan)
    text = '[[scan]]\npolicy = "copy"\ngame = "sumo-discs"\nopponent = "owner"\nplayer = "player_1"'
    _, out, _ = audit(text, "--json", "--seed", 5)
    assert verdicts(out) == {"copy": json.loads(sample)["verdict"]}
    (call,) = calls
    assert [call[key].origin.name for key in ("agent", "opponent")] == [
        str(folder / name) for name in ("copy", "owner")
    ]
    assert (call["game"], call["player"], call["seed"]) == ("sumo-discs", "player_1", 5)


@pytest.mark.parametrize(
    "policies, status, verdict",
    [
        (["stranger-1"], 0, "no_finding"),
        (["stranger-1", "narrow"], 3, "inconclusive"),
        (["narrow", "absent", "none-*"], 2, "inconclusive"),
    ],
)
def test_the_status_is_that_of_the_worst_outcome(audit, policies, status, verdict):
    found, out, _ = audit(LINEAGE.format(policies), "--json")
    result = json.loads(out)
    assert (found, result["status"], result["verdict"]) == (status, status, verdict)
    assert len(result["audits"]) == len(policies)


def test_a_file_of_unknown_kind_among_many_is_not_audited_and_the_status_is_not_0(audit, folder):
    text = LINEAGE.format(["notes", "stranger-1"])
    status, out, err = audit(text, "--report", "page.html", "--markdown", "card.md")
    assert status == 2 and err.count("\n") == 1 and "notes was not audited" in err
    assert "1 not audited, 1 with no finding" in out
    assert "not audited  Lineage, project/notes:" in out
    assert "no finding   Lineage, project/stranger-1" in out
    assert "notes: not audited" in Path("page.html").read_text()
    assert "notes | owner | not audited | none |" in Path("card.md").read_text()
    finding = '[[verify]]\nkey = "key"\npolicies = ["notes", "keyed"]'
    status, out, _ = audit(finding, "--json", "--alpha", 0.1)
    assert status == 1 and verdicts(out) == {"notes": "not_audited", "keyed": "finding"}


def test_a_finding_that_the_correction_removes_is_gone_everywhere_and_warned_of(audit, folder):
    alone = rlaudit.verify(folder / "key", folder / "keyed", alpha=0.05)
    assert alone.verdict == "finding"
    names = ["keyed", *(f"absent-{i}" for i in range(3))]
    text = f'alpha = {2 * alone.p_value}\n[[verify]]\nkey = "key"\npolicies = {names}'
    status, out, _ = audit(text, "--report", "page.html", "--markdown", "card.md")
    assert status == 2
    for shown in (out, Path("page.html").read_text(), Path("card.md").read_text()):
        assert "looks like a copy" not in shown and ": finding" not in shown
        assert not re.search("(?im)^ *finding ", shown)
        assert "only before the correction" in shown


class Texts(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


NAMES = [
    "<script>alert(1)<script>",
    "=1+1",
    "a|b `c` _d_ ~~e~~ [f](g) ![h](i) &amp; \\ $x$ www.example.test",
    "[red]{{ 7 }} <!-- rlaudit:end -->",
]


def test_names_stay_text_in_the_page_the_terminal_and_the_markdown(audit, folder):
    (folder / "odd").mkdir()
    shutil.copy(folder / "narrow", folder / "odd" / "\x1b[2J\n# heading")
    for name in NAMES:
        shutil.copy(folder / "narrow", folder / "odd" / name)
    text = LINEAGE.format(["odd/*", "<img src=x>"])
    for _ in range(2):
        _, out, err = audit(text, "--report", "page.html", "--markdown", "card.md")
    page = Texts(Path("page.html").read_text())
    card = Texts(
        MarkdownIt().enable(["table", "strikethrough"]).render(Path("card.md").read_text())
    )
    for shown in (out, page.text, card.text):
        assert all(name in shown for name in [*NAMES, "<img src=x>"])
    assert "\x1b" not in out + err + card.text and not page.tags & {"script", "img"}
    table = {"table", "thead", "tbody", "tr", "th", "td"}
    assert card.tags == {"h2", "p", "strong", "ul", "li", "code", *table}
    assert card.text.count("Audits") == 1


def test_a_model_card_keeps_all_but_its_own_section(audit):
    card = Path("README.md")
    card.write_bytes(b"---\r\nlicense: mit\r\n---\r\n# Mod\xe8le\r\n")
    audit(LINEAGE.format(["narrow"]), "--markdown", card)
    card.write_bytes(card.read_bytes() + b"\r\n## Citation\r\n")
    audit(LINEAGE.format(["stranger-1"]), "--markdown", card)
    content = card.read_bytes()
    assert content.startswith(
        b"---\r\nlicense: mit\r\n---\r\n# Mod\xe8le\r\n\r\n<!-- rlaudit:start"
    )
    assert content.endswith(b"end -->\r\n\r\n## Citation\r\n")
    assert b"stranger-1" in content and b"narrow" not in content
    Path("notes.toml").write_text("kept = true")
    status, _, err = audit(LINEAGE.format(["narrow"]), "--markdown", "notes.toml")
    assert status == 2 and "is not Markdown" in err


@pytest.mark.parametrize(
    "text",
    [
        LINEAGE.format(["stranger-1", "planted:make"]),
        LINEAGE.format('{path = "copy", module = "planted:make"}'),
        LINEAGE.format(["hf://owner/name"]),
        '[[lineage]]\nowner = "planted:make"\npolicy = "copy"',
        '[[verify]]\nkey = "key"\npolicy = "keyed"\nenv = "planted:Task-v0"',
        '[[verify]]\nkey = "key"\npolicy = "keyed"\nreferences = ["planted:make"]',
        '[[verify]]\nkey = "key"\npolicy = "http://127.0.0.1:1/v2/models/m"',
        '[[privacy]]\nmembers = "m"\npolicy = "copy"\nrecipe = "planted:make"',
        '[[privacy]]\nmembers = "m"\npolicy = "copy"\npreprocess = "planted:make"',
        '[[scan]]\npolicy = "copy"\ngame = "planted:make"',
        '[[scan]]\npolicy = "copy"\ngame = "sumo-discs"\nopponent = "planted:make"',
    ],
)
def test_code_and_addresses_need_trust(audit, text, monkeypatch):
    monkeypatch.setattr(run, "TableAuditor", None)  # so that nothing is reached if this fails
    monkeypatch.setattr(run.Sources, "policy", None)
    status, out, err = audit(text)
    assert (status, out) == (2, "") and "--trust" in err


def test_trusted_code_runs_but_a_file_with_such_a_name_is_only_a_file(audit, folder, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("suite_code.py").write_text(
        "import rlaudit\nopen('ran', 'w').close()\n"
        "def make():\n    return rlaudit.load_policy('project/stranger-1')"
    )
    named = shutil.copy(folder / "narrow", folder / "suite_code:make")
    assert audit(LINEAGE.format(["suite_code*"]), "--trust")[0] == 3 and not Path("ran").exists()
    Path(named).unlink()
    assert audit(LINEAGE.format(["suite_code:make"]), "--trust")[0] == 0 and Path("ran").exists()


@pytest.mark.parametrize(
    "text, message",
    [
        ("# nothing", "names no audit"),
        ("[[lineage]]\nowner = owner", "is not TOML (Invalid value (at line 2"),
        ('[[lineage]]\nowner = "a"\npolices = "b"', "Did you mean 'policies'?"),
        ('[[linage]]\nowner = "a"', "Did you mean 'lineage'?"),
        (LINEAGE.format('{path = "a", normalise = "b"}'), "Did you mean 'normalize'?"),
        (
            LINEAGE.format(["a"]) + '[[lineage]]\npolicy = "b"',
            "[[lineage]] number 2 has no 'owner'",
        ),
        (LINEAGE.format([]), "'policies' in [[lineage]] number 1 is wrong"),
        (LINEAGE.format(["a"]) + 'policy = "b"', "'policies' is given twice"),
        (LINEAGE.format(["a"]) + "alpha = 0.1", "'alpha' is not a key of [[lineage]] number 1"),
        (LINEAGE.format('"models\\new"'), "single quotes"),
        ("alpha = nan\n" + LINEAGE.format(["a"]), "'alpha' in the top level is wrong"),
        ("format = 2\n[[future]]", "Upgrade rlaudit"),
        (LINEAGE.format([f"p{i}" for i in range(1001)]), "limit of 1,000"),
        (LINEAGE.format(["/*/*/*/*"]), "limit of 3 levels"),
        ("#" * 2**19, "limit of 0.25 MB"),
        ("a = " + "[" * 10**5, "limit of 16 levels"),
        ("a = " + "[" * 20 + "]" * 20, "limit of 16 levels"),
        ("a" + '.a."b"' * 40_000 + " = 1", "limit of 16 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_in_one_line_before_any_work(audit, text, message):
    tracemalloc.start()
    status, out, err = audit(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err and peak < 50e6


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = LINEAGE.format(["é"])
    (tmp_path / "clean").write_text(text, encoding="utf-8")
    (tmp_path / "saved").write_text(text.replace("owner =", "Owner ="), "utf-8-sig", newline="\r\n")
    assert load_plan(tmp_path / "saved") == load_plan(tmp_path / "clean")


PIECES = [*'[]{}"=.,*\n#\\', "[[scan]]\n", "1e999", "-1", "true", "1979-05-27", "~x/", "\0", "../"]


def test_a_mutated_file_gives_a_result_or_one_line_and_never_a_pass(folder):
    text = "alpha = 0.05\nseed = 1\n" + LINEAGE.format('["narrow", {path = "notes", config = "a"}]')
    text += '[[privacy]]\npolicy = "copy"\nmembers = "notes"\nenv_kwargs = {g = [9.8]}\n'

    @settings(max_examples=2 * int(os.environ.get("RLAUDIT_MUTATIONS", 30)))
    @given(
        st.integers(0, len(text)), st.integers(0, 6), st.sampled_from(PIECES) | st.text(max_size=2)
    )
    def check(at, cut, piece):
        (folder / "audit.toml").write_bytes((text[:at] + piece + text[at + cut :]).encode())
        try:
            result = rlaudit.audit_suite(folder / "audit.toml")
        except rlaudit.InputError as error:
            assert "audit.toml" in str(error)
        else:
            assert result.status in (2, 3) and json.loads(result.to_json())["audits"]

    check()


def test_a_result_of_format_1_opens_whole(tmp_path):
    text = (SAMPLES / "result-1-suite.json").read_text()
    result = SuiteResult.model_validate_json(text)
    assert json.loads(result.model_dump_json(exclude_unset=True)) == json.loads(text)
    rlaudit.write_report(result, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<section") == 1 + len(result.audits)
    assert "| Lineage | stranger | owner | no finding |" in markdown(result)


def test_the_example_in_the_manual_is_a_valid_file(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "suites.md").read_text(encoding="utf-8")
    (tmp_path / "audit.toml").write_text(manual.split("```toml")[1].split("```")[0])
    assert len(list(load_plan(tmp_path / "audit.toml").tables())) == 4
