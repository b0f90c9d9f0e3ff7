"""Run one command, then print a line of JSON: the seconds spent in its Python function, and the peak memory.

python benchmarks/timed_command.py FUNCTION COMMAND [ARGUMENT ...]

command_runner.py runs this script once for each row of a table.
"""

import json
import resource
import sys
import time

import microtome
from microtome import cli
from microtome.command_support.options import Options


def record_durations(function_name, durations):
    """Replace `microtome.FUNCTION` with a wrapper that appends the seconds of each call to `durations`."""
    function = getattr(microtome, function_name)

    def time_function(*arguments, **options):
        start_time = time.perf_counter()
        result = function(*arguments, **options)
        durations.append(time.perf_counter() - start_time)
        return result

    # The command imports the function lazily from the module that defines it, and so gets the replacement.
    setattr(sys.modules[function.__module__], function_name, time_function)


def main():
    function_name = sys.argv.pop(1)
    durations = []
    run_and_save_result = Options.run_and_save_result

    # Looking up the function imports PyTorch, so that waits until the command has imported it in its own way.
    def run_with_timer(options, kind, compute):
        def compute_with_timer():
            record_durations(function_name, durations)
            return compute()

        run_and_save_result(options, kind, compute_with_timer)

    Options.run_and_save_result = run_with_timer
    cli.main()
    usage = resource.getrusage(resource.RUSAGE_SELF)
    measurement = {
        "function_seconds": durations[-1],
        "peak_gigabytes": usage.ru_maxrss / 1e6,
    }
    print(json.dumps(measurement))


if __name__ == "__main__":
    main()
