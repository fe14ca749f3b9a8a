import shutil
from pathlib import Path

from rlaudit.execution import content
from rlaudit.stats.tests import bonferroni
from rlaudit_studies.markdown import table


def test_editing_a_study_leaves_the_products_cache_keys_alone(tmp_path, monkeypatch):
    source = Path(content.__file__).parents[2]
    for package in content.OUR_PACKAGES:
        shutil.copytree(
            source / package, tmp_path / package, ignore=shutil.ignore_patterns("__py*")
        )
    monkeypatch.setattr(content, "__file__", str(tmp_path / "rlaudit/execution/content.py"))
    monkeypatch.setattr(content, "_source_hash", content._source_hash.__wrapped__)

    def keys_after_editing(file):
        with (tmp_path / file).open("a") as module:
            module.write("# edited\n")
        return content.content_hash(bonferroni), content.content_hash(table)

    product, study = keys_after_editing("rlaudit_studies/bench.py")
    same_product, other_study = keys_after_editing("rlaudit_studies/bench.py")
    assert same_product == product and other_study != study
    assert content._source_hash("rlaudit") == content._SOURCE
    assert keys_after_editing("rlaudit/core/seeds.py")[0] != product
