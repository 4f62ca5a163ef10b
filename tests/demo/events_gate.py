"""A gate on a day's Iceberg partition, and a pipeline that depends on it."""

from demo.console import print_heading, print_table, print_text, verify_claim
from demo.context import DemoContext, load_example, load_seed_statements
from demo.progress import RunWatcher, find_step, get_error_kind, get_outcome

SERVICES = ("trino",)
COMPONENTS = (("real", "Trino with Iceberg, over verified TLS"),)
# As examples/seed/trino.sql loads them.
GOOD_DAY, BAD_DAY = "2025-03-01", "2025-03-02"

PUBLISHED = "iceberg.analytics.published_days"
PUBLISH = {
    "trigger": {"after": "events_gate"},
    "steps": [{"execute": {"connection": "trino", "sql": f"insert into {PUBLISHED} values ({{{{ date }}}})"}}],
}


def run_demo(context: DemoContext) -> None:
    trino = context.stack.trino
    _prepare_demo(context)

    print_heading("The partitions of iceberg.analytics.events")
    counts = "select event_date, count(*), count_if(customer_id is null) from iceberg.analytics.events"
    partitions = trino.execute(f"{counts} group by event_date order by event_date")
    print_table(["event_date", "rows", "without customer_id"], partitions)

    print_heading("1. A complete day")
    run = context.run_pipeline("events_gate", GOOD_DAY, exit_status=0)
    verify_claim("The verdict is pass", find_step(run, "check")["report"]["verdict"], "pass")
    print_text("Its success starts `publish`")
    run = RunWatcher(context.deployment, context.deployment.wait_for_run("publish")).watch_to_completion()
    verify_claim(
        "`publish` succeeded, for the same day", (get_outcome(run), run["period"]["date"]), ("succeeded", GOOD_DAY)
    )

    print_heading("2. A half-loaded day")
    run = context.run_pipeline("events_gate", BAD_DAY, exit_status=1)
    verify_claim("The gate failed the run", get_error_kind(run), "QualityBreach")
    measured = [rule["value"] for rule in find_step(run, "check")["report"]["rules"]]
    verify_claim("It measured what the table above shows", measured, partitions[1][1:])
    execution = context.deployment.describe_execution(run)
    failure = (execution["status"], execution.get("error"))
    verify_claim(
        "Step Functions shows the execution red: FAILED, with QualityBreach", failure, ("FAILED", "QualityBreach")
    )
    context.show_alert("events_gate", *map(str, measured))

    print_heading("3. What ran downstream")
    # Processes any pending effects of the failed run.
    context.deployment.invoke_settle()
    print_text("$ lakegate runs")
    print_text(context.deployment.cli("runs").stdout)
    verify_claim(
        "`publish` ran for the first day only", [r["date"] for r in context.deployment.list_runs("publish")], [GOOD_DAY]
    )
    verify_claim(f"{PUBLISHED} has that day alone", trino.execute(f"select day from {PUBLISHED}"), [[GOOD_DAY]])
    verify_claim("There was one alert in all", len(context.session.list_alerts()), 1)


def _prepare_demo(context: DemoContext) -> None:
    for statement in [*load_seed_statements("trino"), f"create table {PUBLISHED} (day date)"]:
        context.stack.trino.execute(statement)
    file = load_example("events_gate", "trino", "slack")
    file["pipelines"]["events_gate"]["enabled"] = False
    file["pipelines"]["publish"] = PUBLISH
    context.start_dev(
        file,
        {"trino": context.stack.trino.secret},
        "its 06:00 schedule is off, and `lakegate run` starts each day",
        f"a second pipeline, `publish`, has `after: events_gate` and adds the day to {PUBLISHED}",
    )
