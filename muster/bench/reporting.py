"""Where a benchmark's results go: tables or JSON on standard output, a JSON file, and a plot."""

import importlib.util
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from muster.errors import ConfigError

Report = TypeVar("Report", bound=Mapping[str, object])
_FILE = click.Path(dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class Outputs:
    """Making one refuses a file that could not be written, before minutes go into measuring."""

    as_json: bool
    save: Path | None
    picture: Path | None

    def __post_init__(self) -> None:
        for path in (self.save, self.picture):
            if path and not path.parent.is_dir():
                raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")
        if self.picture and self.picture.suffix not in (".png", ".svg"):
            raise ConfigError(f"--plot writes a .png or .svg file, not {self.picture.name}")
        if self.picture and importlib.util.find_spec("matplotlib") is None:
            raise ConfigError("--plot needs matplotlib; run: pip install matplotlib")

    def publish(self, report: Report, show: Callable[[Report], None], plot: Callable[[Report, Path], None]) -> None:
        text = json.dumps(report, indent=1)
        if self.as_json:
            click.echo(text)
        else:
            show(report)
        try:
            if self.save:
                self.save.write_text(text + "\n")
            if self.picture:
                plot(report, self.picture)
        except OSError as error:
            raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from error


def output_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --json, --save and --plot, and calls the command with `outputs`."""

    @click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
    @click.option("--save", type=_FILE, help="Also write the JSON to this file.")
    @click.option("--plot", "picture", type=_FILE, help="Draw a .png or .svg file.")
    @wraps(command)
    def with_outputs(*arguments: Any, as_json: bool, save: Path | None, picture: Path | None, **others: Any) -> Any:
        return command(*arguments, outputs=Outputs(as_json, save, picture), **others)

    return with_outputs
