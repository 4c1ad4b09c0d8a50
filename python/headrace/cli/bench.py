"""Measure Headrace against plain PyTorch, torch.compile and ONNX Runtime, on full-size models."""

import argparse
import json
from dataclasses import asdict, replace
from functools import partial

from headrace import Error
from headrace.cli import arguments
from headrace.cli.libraries import prepare_libraries
from headrace.cli.output import print_table, write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help="names from --list, or 'cuda' or 'cpu' for all of a device's (default: all that can run)",
    )
    parser.add_argument("--list", action="store_true", help="show the rows and measure nothing")
    parser.add_argument("--json", type=arguments.output_file, metavar="FILE", help="also write every measurement")
    parser.add_argument("--chart", type=arguments.output_file, metavar="FILE", help="also draw the times, as SVG")
    parser.add_argument("--breakdown", action="store_true", help="also show each kernel's time and rate")
    parser.add_argument("--trace", type=arguments.output_file, metavar="FILE", help="write the kernels for Perfetto")


def run(options: argparse.Namespace) -> None:
    prepare_libraries()
    from headrace.bench import catalogue, chart, runner

    all_rows = catalogue.ROWS
    if options.list:
        listing = [(row.name, row.device, target.title, target.reach) for row in all_rows for target in row.targets]
        print_table([("row", "device", "figure", "reach"), *listing])
        return

    selected = runner.select(all_rows, options.rows)
    machine = runner.describe_machine()
    say, described = partial(print, flush=True), [f"{name} {value}" for name, value in machine.items()]
    say(", ".join(described))
    outcomes = []
    events: list[dict[str, object]] = []
    for outcome in runner.run(selected, options.breakdown or bool(options.trace), say):
        outcomes.append(replace(outcome, breakdowns=[]))
        say(outcome.summary())
        for breakdown in outcome.breakdowns:
            if options.breakdown:
                say(f"\n{breakdown}\n")
            events += breakdown.trace_events(outcome.row, track=len(events) + 1)
        # Written after every row, so that a run cut short keeps what it measured.
        if options.trace:
            write_atomically(options.trace, json.dumps({"traceEvents": events}).encode())
        if options.json:
            document = {"machine": machine, "rows": [asdict(done) for done in outcomes]}
            write_atomically(options.json, json.dumps(document, indent=2).encode() + b"\n")
        if options.chart:
            groups = {
                f"{done.row}: {done.figures[0].title.partition(', against')[0]}": times
                for done in outcomes
                if not done.error and (times := chart.times_in(done.measurements))
            }
            write_atomically(options.chart, chart.draw(groups, "\n".join(described)).encode())

    print()
    table = [
        (outcome.row, figure.title, figure.sides, figure.measured, figure.reach, figure.verdict)
        for outcome in outcomes
        for figure in outcome.figures
    ]
    print_table([("row", "figure", "sides", "measured", "reach", "verdict"), *table])
    if failed := [outcome.row for outcome in outcomes if outcome.error]:
        raise Error(f"these rows failed: {', '.join(failed)}")
