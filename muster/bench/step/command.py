"""`muster bench step`: one rank's steps, in this process, with no server in between."""

import json

import click
from rich import box
from rich.table import Table
from rich.text import Text

from muster.bench.shapes import chosen_shapes, first_token_label, shape_options
from muster.configs.engine import EngineSettings
from muster.configs.layout import Layout
from muster.configs.model import ModelSettings
from muster.configs.settings import Settings
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.terminal import out

_PROFILE_ROWS = 12


@click.command()
@shape_options
@click.option("--constrained", is_flag=True, help="Also time each decode with every request held to a JSON schema.")
@click.option("--profile", is_flag=True, help="Also list the kernels that take longest.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@setting_options(ModelSettings, Layout, EngineSettings, leave_out=set(Layout.__struct_fields__) - {"device"})
def step(
    settings: Settings,
    prompts: tuple[int, ...],
    decodes: tuple[str, ...],
    constrained: bool,
    profile: bool,
    as_json: bool,
) -> None:
    """Time a model's prefill and decode steps on one device, without Ray, a scheduler or HTTP."""
    lengths, shapes = chosen_shapes(prompts, decodes)

    from muster.bench.step.timing import Bench

    bench = Bench(settings, lengths, shapes)
    timings = {first_token_label(length): bench.prefill(length, profile) for length in lengths}
    timings |= {shape.label: bench.decode(shape, profile) for shape in shapes}
    if drafts := settings.engine.drafts:
        timings |= {f"with {drafts} drafts, {shape.label}": bench.decode(shape, profile, drafts) for shape in shapes}
    for shape in shapes if constrained else ():
        timings[f"constrained, {shape.label}"] = bench.decode(shape, profile, constrained=True)

    if as_json:
        cases = {case: timing._asdict() for case, timing in timings.items()}
        click.echo(json.dumps({"schema": 1, "device": bench.device_name, "backend": bench.backend, "cases": cases}))
        return
    table = Table(box=box.SIMPLE_HEAD, show_header=False, show_edge=False, pad_edge=False)
    for case, timing in timings.items():
        table.add_row(Text(case, "bold" if profile else ""), f"{timing.ms:.4g}")
        for kernel, ms in list(timing.kernels_ms.items())[:_PROFILE_ROWS]:
            table.add_row(Text(f"  {kernel[:70]}"), f"{ms:.4g}")
    out.print(f"{bench.device_name}, {bench.backend} attention")
    out.print(table)
