"""`python -m tools.standin PORT [--shares HOST:PORT] [--device JSON] [vLLM's flags]`"""

import argparse
import contextlib
import json
import os
import signal
import sys
import time

from tools.standin.device import Options
from tools.standin.launch import standin


def parse():
    parser = argparse.ArgumentParser("python -m tools.standin", epilog="Other flags are vLLM's.", allow_abbrev=False)
    parser.add_argument("port", type=int)
    parser.add_argument("--shares", metavar="HOST:PORT", help="the control address of Partywall's scheduler")
    parser.add_argument("--device", metavar="JSON", type=json.loads, default={}, help='such as {"noise": 0.05}')
    arguments, flags = parser.parse_known_args()
    if arguments.shares and not os.environ.get("PARTYWALL_SECRET"):
        parser.error("--shares needs the gateway's PARTYWALL_SECRET in the environment")
    try:
        Options(**arguments.device)
    except (TypeError, ValueError) as error:
        parser.error(f"--device: {error}")
    return arguments, flags


def main():
    arguments, flags = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    engine = standin(*flags, control=arguments.shares, device=arguments.device, port=arguments.port)
    with contextlib.suppress(KeyboardInterrupt), engine as server:
        print(f"Stand-in device at {server.url}: API server {server.api_pid}, engine core {server.core_pid}")
        shown = 0
        while True:
            status, log = server.process.poll(), server.output()
            print(log[shown:], end="", flush=True)
            if status is not None:
                sys.exit(f"vLLM ended with status {status}")
            shown = len(log)
            time.sleep(1)


if __name__ == "__main__":
    main()
