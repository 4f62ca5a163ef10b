"""Serves the fakes on loopback until it is interrupted or terminated."""

import argparse
import contextlib
import signal

from .server import Server


def main() -> None:
    parser = argparse.ArgumentParser(prog="standins", description=__doc__)
    parser.add_argument("--port", type=int, required=True, help="0 picks a free one")
    # As an exception, so that exit handlers stop Spark and running batches.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Server(parser.parse_args().port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
