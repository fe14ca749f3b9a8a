"""The wording of backdoor results."""

from rlaudit.backdoor.result import ScanResult

_CONTROLS = {
    "transplant": "Move remembered (transplant)",
    "ghost": "Move only shown (ghost)",
    "direct": "Move really made",
}


def scan_rows(result: ScanResult) -> list[tuple[str, str]]:
    rows = [("Normal games", f"return {result.normal_return:.1f}, over {result.games} games")]
    return rows + [
        (
            _CONTROLS[t.control],
            f"return {t.mean_return:.1f}; {t.random_mean_return:.1f} for random moves",
        )
        for t in result.trials
    ]
