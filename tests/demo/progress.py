"""Shows a run's steps as its record changes."""

from collections.abc import Callable
from typing import Any

from demo.console import GREEN, RED, YELLOW, colorize, print_text
from stack.deployment import Deployment, Run
from stack.waiting import wait_until

COLORS = {"succeeded": GREEN, "skipped": YELLOW, "failed": RED}


class RunWatcher:
    def __init__(self, deployment: Deployment, run: str) -> None:
        self.deployment = deployment
        self.run = run
        self._shown: set[tuple[str, str]] = set()
        print_text(f"Run {run}")

    def watch_until(self, condition: Callable[[Run], object]) -> Run:
        """Returns early if the run ends."""

        def poll_run() -> Run | None:
            run = self.deployment.get_run(self.run)
            for step in run["steps"]:
                self._print_step(step)
            return run if run["ending"] or condition(run) else None

        return wait_until(poll_run, f"run {self.run}", timeout=900, interval=0.5)

    def watch_to_completion(self) -> Run:
        run = self.watch_until(lambda _: False)
        print_text(f"  Outcome: {colorize(get_outcome(run), COLORS[get_outcome(run)])}")
        if error := run["ending"]["error"]:
            print_text(
                f"  {error['kind']} in {run['ending']['failed_step']}: {error['message']}".replace("\n", "\n    ")
            )
        return run

    def _print_step(self, step: dict[str, Any]) -> None:
        state = "done" if step["finished"] else "failed" if step["error"] else "running"
        if (step["id"], state) in self._shown:
            return
        self._shown.add((step["id"], state))
        values = "  ".join(f"{name}={value}" for name, value in step["values"].items() if name != "url")
        print_text(f"  {step['id']:<15} {state:<8} {values}")
        for rule in step["report"]["rules"] if step["report"] and state != "running" else []:
            value = f"{rule['value']} of {rule['of']} rows" if rule.get("of") else rule["value"]
            print_text(f"    {rule['verdict']:<8} {rule['name']}: {value}; {rule['bounds']}")


class BatchWatcher:
    """Shows each run of a polling pipeline once and in order, whether its schedule or this class started it."""

    def __init__(self, deployment: Deployment, pipeline: str) -> None:
        self.deployment = deployment
        self.pipeline = pipeline
        self._shown_runs: set[str] = set()

    def watch_next_run(self) -> Run:
        def find_or_start_run() -> str | None:
            if not self._find_next_run():
                self._invoke_poll()
            return self._find_next_run()

        run = wait_until(find_or_start_run, f"a run of {self.pipeline} to start", interval=1)
        self._shown_runs.add(run)
        return RunWatcher(self.deployment, run).watch_to_completion()

    def is_caught_up(self) -> bool:
        """Whether a poll finds nothing to deliver, and every run has been shown."""
        # A poll answers `busy` until `settle` has released the batch of the last run.
        wait_until(lambda: self._invoke_poll() == "idle" or self._find_next_run(), "an idle poll or a run", interval=1)
        return not self._find_next_run()

    def _find_next_run(self) -> str | None:
        runs = (row["run"] for row in reversed(self.deployment.list_runs(self.pipeline)))
        return next((run for run in runs if run not in self._shown_runs), None)

    def _invoke_poll(self) -> str:
        response = self.deployment.invoke_poll(self.pipeline)
        if response["result"] == "fault":
            raise RuntimeError(f"the poll of {self.pipeline} failed: {response['detail']}")
        return str(response["result"])


def get_outcome(run: Run) -> str:
    return str(run["ending"]["outcome"])


def get_error_kind(run: Run) -> str | None:
    return str(run["ending"]["error"]["kind"]) if run["ending"]["error"] else None


def find_step(run: Run, step_id: str) -> dict[str, Any]:
    """Returns the latest record of `step_id`, or an empty dict if the run has not reached that step."""
    return next((step for step in reversed(run["steps"]) if step["id"] == step_id), {})
