"""The page in a real browser: wide and narrow, light and dark."""

import html
import json
import re
import shutil
import subprocess

import pytest
from support import SAMPLES
from test_stored_formats import RECORDS

import rlaudit

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
# By default Chromium calls its maker's servers.
OFFLINE = (
    "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update --no-proxy-server "
    "--allow-file-access-from-files"
)
VIEWS = [(width, scheme) for width in (1200, 360) for scheme in ("light", "dark")]
MEASURE = """<pre></pre><script>onload = () => {
  const brightness = colour => colour.match(/\\d+/g).slice(0, 3).reduce((a, b) => a + +b, 0) / 3;
  const measured = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = kind => [...page.querySelectorAll(kind)];
    const style = element => frame.contentWindow.getComputedStyle(element);
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      paper: brightness(style(page.querySelector("section")).backgroundColor),
      inks: all("figure text").map(text => brightness(style(text).fill)),
      drawings: all("figure svg, figure img").map(x => x.getBoundingClientRect().width),
      films: all("img").map(image => [image.naturalWidth, image.getBoundingClientRect().top]),
    };
  });
  document.querySelector("pre").textContent = JSON.stringify(measured);
}</script>"""


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_every_kind_of_result_fits_and_can_be_read(tmp_path):
    names = [name for name in RECORDS if name.startswith("result")]
    results = [RECORDS[n].model_validate_json((SAMPLES / f"{n}.json").read_text()) for n in names]
    rlaudit.write_report(results, tmp_path / "report.html")
    frames = (
        f'<iframe src="report.html" style="width: {width}px; color-scheme: {scheme}"></iframe>'
        for width, scheme in VIEWS
    )
    (tmp_path / "views.html").write_text(f"<!doctype html>{''.join(frames)}{MEASURE}")
    command = [BROWSER, *OFFLINE.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "views.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    measured = json.loads(html.unescape(re.search("<pre>(.+?)</pre>", shown)[1]))

    for (width, scheme), view in zip(VIEWS, measured, strict=True):
        assert view["overflow"] <= 0
        assert (view["paper"] < 128) == (scheme == "dark")
        assert min(abs(ink - view["paper"]) for ink in view["inks"]) > 150
        assert 250 < min(view["drawings"]) <= max(view["drawings"]) < width
        (pixels, top), (_, other_top) = view["films"]
        assert pixels > 0 and (top == other_top) == (width > 1000), "side by side where they fit"
