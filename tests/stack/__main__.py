"""`python -m stack`: what `./dev up`, `./dev down` and `./dev test` use."""

import argparse
import os
import subprocess
import sys

from stack import environment, registry
from stack.stack import INTERRUPTED, SERVICES, Stack, exit_cleanly_on_signals, start_temporary_stack


def start_services(services: list[str]) -> None:
    stack = registry.find_stack(registry.UP_STACK_NAME) or Stack.create()
    registry.register_stack(stack, registry.UP_STACK_NAME)
    stack.start(services or SERVICES)
    print(f"export LAKEGATE_STACK={stack.file}")


def stop_services(services: list[str]) -> None:
    if not services:
        for stack in registry.unregister_all_stacks():
            stack.remove()
    elif started := registry.find_stack(registry.UP_STACK_NAME):
        started.stop(services)


def run_command(command: list[str]) -> int:
    if stack := Stack.from_environment():
        return _run_on_stack(stack, command)
    print("Starting the stack", file=sys.stderr)
    with start_temporary_stack() as stack:
        return _run_on_stack(stack, command)


def _run_on_stack(stack: Stack, command: list[str]) -> int:
    # Cargo needs the caller's environment, but the caller's AWS_* variables must not be inherited.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    aws = {
        name: value
        for name, value in environment.build_aws_env(stack.get_url("aws")).items()
        if name.startswith("AWS_")
    }
    return subprocess.call(command, env={**inherited, **aws, "LAKEGATE_STACK": str(stack.file)})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m stack")
    actions = parser.add_subparsers(dest="action", required=True)
    for action, summary in (("up", "start servers and leave them running"), ("down", "stop them")):
        actions.add_parser(action, help=summary).add_argument("services", nargs="*", choices=SERVICES)
    runner = actions.add_parser("run", help="run a command with LAKEGATE_STACK set, on a new stack if it is not")
    runner.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    exit_cleanly_on_signals()
    try:
        if arguments.action == "run":
            return run_command(arguments.command)
        (start_services if arguments.action == "up" else stop_services)(arguments.services)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main())
