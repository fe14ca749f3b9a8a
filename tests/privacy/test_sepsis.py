import numpy as np
import pytest

from rlaudit.core.seeds import Seed
from rlaudit_studies.privacy.sepsis import PACKAGE, study_sepsis


@pytest.mark.slow
@pytest.mark.skipif(PACKAGE is None, reason="needs the icu-sepsis package")
def test_the_off_policy_estimate_is_near_the_true_return():
    for row in study_sepsis(Seed(1)).policies:
        error = np.mean([x.value for x in row.estimates]) - row.true_return
        assert abs(error) < (0.05 if row.policy.startswith("worst") else 0.02)
