"""`lakegate report`, rendered in a browser."""

import json
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from scenario import Case, declare_pipeline

from stack import environment
from stack.cli import Cli

pytest_plugins = "scenario.fixtures"


def render_page(page: Path) -> subprocess.CompletedProcess[str]:
    """The page's DOM on stdout and its console on stderr. It leaves a screenshot beside the page."""
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), "chromium")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.parent / 'browser'}",
        "--enable-logging=stderr",
        "--window-size=1280,1000",
        f"--screenshot={page.with_suffix('.png')}",
        "--dump-dom",
    ]
    command = [browser, *options, page.as_uri()]
    return subprocess.run(
        command, env=environment.build_base_env(), capture_output=True, text=True, timeout=300, check=True
    )


@declare_pipeline(
    """
    steps:
      - check:
          connection: $db
          table: $case
          where: day = {{ date }}
          rules:
            - row_count: {min: 80, max: 200}
            - range: {name: "</script><b id=injected>negative", column: quantity, from: 0, severity: warn}
            - nulls: {column: quantity, max: 0, usual: {within: 0, of_last: 9}}
    """
)
def test_the_report_shows_verdicts_and_measures_and_is_self_contained(case: Case) -> None:
    today = datetime.now(UTC).date()
    days = [(today - timedelta(days=days_ago)).isoformat() for days_ago in range(6, 0, -1)]
    case.execute_sql("create table $case (day date, quantity int)")
    for day, (count, min_quantity) in zip(
        days, [(100, 1), (120, 1), (40, 1), (110, -3), (130, 1), (125, 1)], strict=True
    ):
        case.execute_sql(
            f"insert into $case select '{day}', generate_series({min_quantity}, {min_quantity + count - 1})"
        )
    case.lakegate("backfill", case.name, "--from", days[0], "--to", days[-1], expected_status=1)
    case.wait_until_settled()
    page = case.lakegate.cwd / "report.html"

    definition = yaml.safe_load((case.shared_deployment.directory / "all" / "lakegate.yaml").read_text())
    definition["pipelines"][case.name]["steps"][0]["check"]["rules"][0]["row_count"]["min"] = 90
    (page.parent / "edited.yaml").write_text(json.dumps(definition))

    Cli(page.parent, case.lakegate.env)("report", case.name, "--file", "edited.yaml", "--out", page)

    assert not re.search(
        r"""<(script|link|img|iframe)[^>]*\b(src|href)=["']?(?!["']?data:)|@import""", page.read_text()
    )
    rendered = render_page(page)
    assert "Uncaught" not in rendered.stderr
    assert '<b id="injected">' not in rendered.stdout
    labels = re.findall(r'(?:title|aria-label)="([^"]*)"|<title>([^<]*)</title>', rendered.stdout)
    described = ["".join(label) for label in labels]
    for day, verdict in ((days[0], "passed"), (days[2], "failed"), (days[3], "warned")):
        assert any(day in label and verdict in label for label in described), (day, described)
    assert "row_count" in rendered.stdout and rendered.stdout.count("<svg") >= 2
    assert "not judged: 4 of 9 runs" in rendered.stdout

    overview, sections = rendered.stdout.split("<section", 1)
    attention = overview.split("<h2>Pipelines")[0]
    assert [status["needs_attention"] for status in case.lakegate.run_json("status")] == [True]
    assert f'href="#pipeline-{case.name}"' in attention
    assert f"Unresolved: {days[2]} (failed)" in attention
    assert "The local file differs" in attention and "min: 90" in attention
    section = sections[sections.index(f'id="pipeline-{case.name}"') :].split("</section>")[0]
    assert f"{days[1]}: 120<" in section and f"Lag of {case.name} over time" in section
    assert "QualityBreach in check" in section and f"<code>lakegate retry {case.name}/" in section
    assert len(re.findall(r'<a href="https://[^"]*:execution:[^"]*"[^>]*>Execution<', section)) == 5
