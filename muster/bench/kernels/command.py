"""`muster bench kernels`: our sparse-attention kernels and the peers', timed in one run."""

import click

from muster.bench.kernels.report import plot, print_tables
from muster.bench.reporting import Outputs, output_options
from muster.errors import ConfigError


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
    from muster.bench.kernels.cases import matching_cases
    from muster.kernels.attention.registry import backend_support

    chosen = matching_cases(patterns)
    if reason := backend_support()["triton"]:
        raise ConfigError(f"the kernel benchmark cannot run: {reason}")

    from muster.bench.kernels.timing import measure

    outputs.publish(measure(chosen), print_tables, plot)
