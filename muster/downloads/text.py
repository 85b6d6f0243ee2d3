"""The tokenizer's files, which only the front reads."""

import hashlib
import logging
from functools import partial
from pathlib import Path

from muster.configs.source import ModelSource
from muster.errors import ModelError

log = logging.getLogger(__name__)

_TOKENIZER = "tokenizer.json"
_BESIDE_IT = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_INSTEAD_OF_IT = ("tiktoken.model", "tokenizer.model", "vocab.json")  # the last two only so that the log names them
_REACH_S = 5


def text_folder(source: ModelSource) -> Path | None:
    """The folder on this machine that holds the tokenizer, if the model has one."""
    if source.folder is None:
        return None
    folder = Path(source.folder)
    if source.kind == "hub" and _complete(source, (_TOKENIZER, *_BESIDE_IT)) and not (folder / _TOKENIZER).exists():
        _complete(source, _INSTEAD_OF_IT)
    return folder


def text_digests(folder: Path) -> dict[str, str]:
    """Of the files there that a front reads."""
    names = ["generation_config.json", _TOKENIZER, *_BESIDE_IT]
    if not (folder / _TOKENIZER).exists():
        names += _INSTEAD_OF_IT
    try:
        found = [name for name in names if (folder / name).is_file()]
        return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest()[:16] for name in found}
    except OSError as error:
        raise ModelError(f"{error.filename} cannot be read: {error.strerror}") from None


def _complete(source: ModelSource, names: tuple[str, ...]) -> bool:
    """Fetches those that the model has. With the hub out of reach, returns False and makes do with the cache."""
    import huggingface_hub as hub

    from muster.downloads.hub import explain, outlast, status_of

    # The cache also remembers which files a commit lacks, so a second launch asks nothing.
    unknown = [name for name in names if hub.try_to_load_from_cache(source.name, name, revision=source.commit) is None]
    if not unknown:
        return True
    # A download would try an absent network again for half a minute. Only the tokenizer itself is worth a wait.
    url = hub.hf_hub_url(source.name, "config.json", revision=source.commit)
    ask = partial(hub.get_hf_file_metadata, url, timeout=_REACH_S)
    try:
        if _TOKENIZER in unknown:
            outlast(ask, reached=False)
        else:
            ask()
    except Exception as error:  # the transport's errors differ between releases of the hub's client
        if _TOKENIZER in unknown:
            log.warning("The tokenizer of %s is not in the cache, and %s", source.name, explain(error))
        return False
    for name in unknown:
        try:
            outlast(partial(hub.hf_hub_download, source.name, name, revision=source.commit))
        except Exception as error:
            if status_of(error) != 404:
                raise ModelError(f"{name} of {source.name} could not be downloaded: {explain(error)}") from None
    return True
