"""`muster bench kernels`: our sparse-attention kernels and the peers', timed in one run."""

import click

from muster.errors import ConfigError
from muster.launcher.bench.kernels_report import plot, print_tables
from muster.launcher.bench.reporting import Outputs, output_options


@click.command()
@click.option(
    "--case",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    help="Run only the cases that match, such as 'Decode, 16 heads: 1 x *'.  [default: all]",
)
@output_options
def kernels(patterns: tuple[str, ...], outputs: Outputs) -> None:
    """Time the sparse-attention kernels beside FlashMLA, DeepGEMM and FlashInfer, where those are installed."""
    from muster.kernels.attention.registry import backend_support
    from muster.launcher.bench.kernels_cases import matching_cases

    chosen = matching_cases(patterns)
    if reason := backend_support()["triton"]:
        raise ConfigError(f"the kernel benchmark cannot run: {reason}")

    from muster.launcher.bench.kernels_timing import measure

    outputs.publish(measure(chosen), print_tables, plot)
