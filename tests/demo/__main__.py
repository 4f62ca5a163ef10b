"""Runs one demo on a private stack. Exits with 1 if a verification fails."""

import argparse
import sys

from demo import daily_rollup, events_gate, mirror, orders
from demo.console import RED, VerificationError, colorize, print_heading, print_table, print_text
from demo.context import DemoContext
from stack import Stack, registry
from stack.stack import INTERRUPTED, exit_cleanly_on_signals

DEMOS = {"orders": orders, "mirror": mirror, "events_gate": events_gate, "daily_rollup": daily_rollup}
COMPONENTS = (
    ("real", "Lakegate: the CLI, the CDK app, the state machines and the compiled Lambda binaries"),
    ("emulator", "AWS (ministack): CloudFormation, EventBridge, Step Functions, Lambda, S3, Secrets Manager"),
)


def run_demo(name: str, stack: Stack) -> DemoContext:
    demo = DEMOS[name]
    print_heading(f"Lakegate demo: {name}. Everything runs on this machine; no cloud service is involved.")
    print_table(["kind", "part"], sorted([*COMPONENTS, *demo.COMPONENTS], key=lambda part: part[0] != "real"))
    print_text(f"Starting the servers in {stack.directory}")
    stack.start(demo.SERVICES)
    context = DemoContext(stack)
    demo.run_demo(context)
    return context


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev demo", description="Runs a pipeline of examples/.")
    parser.add_argument("pipeline", nargs="?", default="orders", choices=DEMOS)
    parser.add_argument("--keep", action="store_true", help="leave the servers running, until `./dev down`")
    arguments = parser.parse_args()

    exit_cleanly_on_signals()
    stack, keep = Stack.create(), arguments.keep
    try:
        context = run_demo(arguments.pipeline, stack)
        print_heading("All verifications passed.")
        if keep:
            print_text(f"To try the commands yourself: {context.write_shell_settings()} && lakegate status")
        return 0
    except KeyboardInterrupt:
        keep = False
        return INTERRUPTED
    except (VerificationError, RuntimeError, TimeoutError, FileNotFoundError) as error:
        print(f"\n{colorize('The demo failed.', RED)} {error}", file=sys.stderr)
        return 1
    finally:
        if keep:
            registry.register_stack(stack, stack.directory.name)
            print_text(f"The servers are still running; {stack.file} has their addresses. `./dev down` stops them.")
        else:
            stack.remove()


if __name__ == "__main__":
    sys.exit(main())
