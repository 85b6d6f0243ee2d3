"""`python -m benchmarks.keys`."""

import os

import click

from muster.configs.wording import counted
from muster.launcher.cli.main import main
from muster.system.signals import stop_signals


@click.group()
def keys() -> None:
    """Measure what named keys cost a front, and how they share a replica."""


@keys.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--keys", "count", type=click.IntRange(1), default=10_000, show_default=True, help="Each has all limits.")
def cost(model: str, count: int) -> None:
    """A front's CPU time with many keys and with none. MODEL gives only its tokenizer and chat template."""
    from benchmarks.keys.cost import measure_cost

    with stop_signals():
        costs = measure_cost(model, count)
    for each in costs:
        click.echo(
            f"Microseconds {each.unit}: {each.without_us:.1f} with its own key, {each.with_us:.1f} with "
            f"{counted(count, 'key')} ({each.with_us / each.without_us - 1:+.1%})"
        )
    _name_the_machine()


@keys.command()
@click.argument("model", default="demo")
@click.option("--seconds", type=click.FloatRange(1), default=30, show_default=True, help="For the shares.")
def overload(model: str, seconds: float) -> None:
    """One key's time to its first token while another floods, and the shares of two that flood."""
    from benchmarks.keys.overload import FLOOD, WEIGHT, WIDTH, measure_overload

    with stop_signals():
        found = measure_overload(model, seconds)
    click.echo(f"{WIDTH} requests run at once, and a flood keeps {FLOOD} open. Medians, to the first token:")
    click.echo(f"  alone: {found.alone_ms:.1f} ms")
    click.echo(f"  under a flood: {found.flooded_ms:.1f} ms, {found.beyond_a_place_ms:.1f} ms after a place is free")
    click.echo(f"  with the flood's own key: {found.same_key_ms:.0f} ms")
    click.echo(f"Weights of {WEIGHT} and 1 got computed tokens as {found.ratio:.2f} to 1")
    _name_the_machine()


def _name_the_machine() -> None:
    click.echo(f"{counted(os.cpu_count() or 1, 'core')}, load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main(keys, "python -m benchmarks.keys")
