"""Run a command and write its seconds and peak megabytes to a file: `python -S launcher.py OUTPUT_PATH COMMAND ...`.

A child's peak resident size starts at its parent's size. A benchmark process is large, so it starts each measured
command through this small one.
"""

import os
import sys
import time
from pathlib import Path

# `ru_maxrss` is in bytes on macOS, and in kilobytes on Linux.
MAXRSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


def main(output_path: str, *command: str) -> int:
    """Run `command`, write its measurements to `output_path`, and return its exit status."""
    start_time = time.perf_counter()
    process_id = os.posix_spawn(command[0], command, os.environ)
    _, wait_status, resource_usage = os.wait4(process_id, 0)
    seconds = time.perf_counter() - start_time
    peak_megabytes = resource_usage.ru_maxrss / MAXRSS_UNITS_PER_MEGABYTE
    Path(output_path).write_text(f"{seconds} {peak_megabytes}")
    return os.waitstatus_to_exitcode(wait_status)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
