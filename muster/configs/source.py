"""What MODEL names: a preset, a folder or a hub repository."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from muster.configs.geometry import Geometry
from muster.configs.hf_config import OPTIONAL_FILES, UnsupportedWeights, read_geometry
from muster.configs.model import ModelSettings
from muster.configs.presets import PRESETS
from muster.configs.wording import all_of, did_you_mean, quoted
from muster.errors import ModelError

HUB_TIMEOUT_S = 30.0
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class ModelSource(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # as the user gave it; for a hub model, the repository
    kind: Literal["preset", "folder", "hub"]
    geometry: Geometry
    folder: str | None = None  # absolute; for a hub model this machine's snapshot, which may hold only the configs
    commit: str | None = None  # of a hub model, so that every node fetches the same files


def find_model(settings: ModelSettings, *, any_engine: bool = False) -> ModelSource:
    """A checkpoint folder comes before a preset of the same name, and both before the hub. No weights are fetched.

    With `any_engine`, its weights may be in a format that muster can size and not load.
    """
    try:
        return _find(settings, _read_sizes if any_engine else read_geometry)
    except UnsupportedWeights:
        raise ModelError(all_of(model_refusals(settings))) from None


def model_refusals(settings: ModelSettings) -> list[str]:
    """Every reason why the model cannot be served as these settings ask."""
    try:
        return settings.refusals(_find(settings, read_geometry).geometry)
    except UnsupportedWeights as error:
        return [str(error), *settings.refusals(error.geometry)]
    except ModelError as error:
        return [str(error)]


def _read_sizes(folder: Path) -> Geometry:
    try:
        return read_geometry(folder)
    except UnsupportedWeights as error:
        if error.geometry.foreign is None:
            raise
        return error.geometry


def _find(settings: ModelSettings, read: Callable[[Path], Geometry]) -> ModelSource:
    name = settings.model
    if name is None:
        raise ModelError(f"no model is given; name a hub model, a folder or a preset ({', '.join(PRESETS)})")
    try:
        path = Path(name).expanduser()
        is_folder, is_file, is_checkpoint = path.is_dir(), path.is_file(), (path / "config.json").exists()
    except (OSError, RuntimeError) as error:  # a name that is too long, a folder that is closed, an unknown ~user
        raise ModelError(f"cannot look for the model {quoted(name)}: {getattr(error, 'strerror', error)}") from None

    if name.lower() in PRESETS and not is_checkpoint:
        return ModelSource(name=name.lower(), kind="preset", geometry=PRESETS[name.lower()])
    if is_folder:
        return ModelSource(name=name, kind="folder", geometry=read(path), folder=str(path.absolute()))
    if is_file:
        raise ModelError(f"{name} is a file; give the folder that holds config.json and the weights")
    if not _HUB_NAME.fullmatch(name):
        if "/" in name:
            raise ModelError(f"there is no folder {name}{_similar_folder(path)}")
        raise ModelError(
            f"{quoted(name)} is not a folder, a hub name (OWNER/NAME) or a preset ({', '.join(PRESETS)})"
            f"{did_you_mean(name.lower(), PRESETS) or _similar_folder(path)}"
        )
    snapshot = _hub_snapshot(name, settings.revision)
    return ModelSource(name=name, kind="hub", geometry=read(snapshot), folder=str(snapshot), commit=snapshot.name)


def _hub_snapshot(repo: str, revision: str | None) -> Path:
    """The cache folder, named after its commit, that holds the repository's config files."""
    import huggingface_hub as hub  # slow to import, and most plans do not need it
    from huggingface_hub import constants, errors

    try:
        # One request with no retry. Left to itself, a download tries an absent network again for half a minute.
        url = hub.hf_hub_url(repo, "config.json", revision=revision)
        hub.get_hf_file_metadata(url, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, HUB_TIMEOUT_S))
        snapshot = Path(hub.hf_hub_download(repo, "config.json", revision=revision)).parent
        for name in OPTIONAL_FILES:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                hub.hf_hub_download(repo, name, revision=snapshot.name)
        return snapshot
    except errors.HFValidationError:
        raise ModelError(f"{quoted(repo)} is neither a folder nor a valid hub name") from None
    except Exception as error:  # the transport's errors differ between releases of the hub's client
        cached = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent
        raise ModelError(_hub_failure(repo, revision, error)) from None


def _hub_failure(repo: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "set HF_TOKEN or run `hf auth login`"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated: accept its terms on its hub page, then {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {quoted(revision)}"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{repo} has no config.json, so it is not a Hugging Face checkpoint"
    if status in (401, 403, 404):
        return (
            f"{repo} is neither a folder nor a model that the hub shows; if it is private, {log_in}"
            f"{_similar_folder(Path(repo))}"
        )
    # The error's own text may hold the endpoint's URL, with a password in it.
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    elif isinstance(error, OSError) and error.filename:
        cause = f"{error.filename} cannot be written ({error.strerror})"
    else:
        cause = f"the hub answered {status}" if status else f"the hub cannot be reached ({type(error).__name__})"
    return f"{repo} is not a folder and not in the hub's cache, and {cause}{_similar_folder(Path(repo))}"


def _similar_folder(path: Path) -> str:
    try:
        names = [entry.name for entry in path.parent.iterdir() if entry.is_dir()]
    except OSError:
        return ""
    return did_you_mean(path.name, names, cutoff=0.75)
