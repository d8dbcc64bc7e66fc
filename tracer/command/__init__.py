"""The `tracer` command."""

import sys

from tracer.command import actions, usage


def main() -> None:
    try:
        request = usage.parse(sys.argv[1:])
        status = actions.BY_NAME[request.command](request)
    except usage.CommandError as error:
        print(f"tracer: {error}", file=sys.stderr)
        status = error.status
    sys.exit(status)
