"""All that the front knows of a model's language: its tokenizer, its chat template and the forms of its replies."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from muster.configs.geometry import Geometry, Vision
from muster.configs.server import ServerSettings
from muster.errors import ConfigError, ModelError, RequestError
from muster.front.images.request_images import Viewing
from muster.front.params import Params
from muster.front.replies.forms import FORMS, ToolForm, form_of_template
from muster.front.replies.reader import THINK_TAGS, ReplyReader
from muster.front.text import probes
from muster.front.text.chat_template import ChatTemplate, find_templates
from muster.front.text.tokenizer import Tokenizer, load_tokenizer, read_object, unsupported_tokenizer

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer | None = None  # None serves token ids only
    template: ChatTemplate | None = None  # None serves no chat
    tool_template: ChatTemplate | None = None  # for requests with tools; few checkpoints have a separate one
    tool_form: ToolForm = FORMS["pythonic"]
    reasons: bool = False  # whether text in <think> tags is returned apart
    why_no_tokenizer: str = "has no tokenizer"  # follows the model's name
    why_no_tools: str | None = None  # set if the model's calls cannot be read
    viewing: Viewing | str = "this model reads only text"  # or why it takes no images
    defaults: dict[str, Any] = field(default_factory=dict)  # for sampling parameters that a request leaves out

    @property
    def markers(self) -> tuple[str, ...]:
        """All markup of its replies. A grammar takes the special tokens in these for text."""
        return (*(THINK_TAGS if self.reasons else ()), *self.tool_form.markers)


def load_text(
    folder: Path | None, geometry: Geometry, settings: ServerSettings, name: str, carried: str | None = None
) -> Text:
    """`name` is the model as the user gave it, which tells apart versions that share a model type.

    `carried` is the text of the file that --chat-template names, which is then not read.
    """
    text = _load_language(folder, geometry, settings, name, carried)
    if geometry.vision:
        text = replace(text, viewing=_viewing(text, geometry.vision, settings))
    return replace(text, defaults=_sampling_defaults(folder, name)) if settings.sampling_defaults == "model" else text


def _viewing(text: Text, sizes: Vision, settings: ServerSettings) -> Viewing | str:
    token = text.tokenizer and text.tokenizer.decode([sizes.token])
    if not (token and text.template and (markup := probes.round_an_image(text.template, token))):
        return "this model's chat template shows no images"
    return Viewing(sizes, *markup, settings.allowed_media_domains, settings.max_body_bytes)


def _sampling_defaults(folder: Path | None, name: str) -> dict[str, Any]:
    config = read_object(folder / "generation_config.json") if folder else {}
    defaults = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
    try:
        Params(**defaults).check(vocab=None)
    except RequestError as error:
        raise ModelError(f"in the generation_config.json of {name}, {error}; see --sampling-defaults") from None
    logger.info("sampling defaults of %s: %s", name, defaults or "none")
    return defaults


def _load_language(
    folder: Path | None, geometry: Geometry, settings: ServerSettings, name: str, carried: str | None
) -> Text:
    tokenizer = load_tokenizer(folder) if folder else None
    if folder is None or tokenizer is None:
        found = unsupported_tokenizer(folder) if folder else None
        text = Text(why_no_tokenizer=f"has a tokenizer that is not supported ({found})") if found else Text()
        if settings.chat_template is not None:
            raise ConfigError(f"--chat-template needs a tokenizer, and {name} {text.why_no_tokenizer}")
        level = logging.WARNING if found else logging.INFO
        logger.log(level, "%s %s, so prompts and results are token ids", name, text.why_no_tokenizer)
        return text
    templates = find_templates(folder, tokenizer, settings.chat_template, geometry.model_type, name, carried)
    if templates is None:
        logger.info("%s has no chat template; pass --chat-template to serve chat", name)
        return Text(tokenizer)
    template, tool_template = templates
    form = _form_of(tool_template) if settings.tool_call_parser == "auto" else settings.tool_call_parser
    reasons = {"auto": "think>" in template.source, "think": True, "none": False}[settings.reasoning_parser]
    calls = form or "not supported"
    logger.info("chat template: %s; tool calls: %s%s", template.origin, calls, "; reasoning apart" if reasons else "")
    if form is None:
        why = (
            "tools are not supported with this model: its chat template writes calls in a form that muster cannot "
            f"read. It reads {', '.join(FORMS)}; see --tool-call-parser"
        )
        return Text(tokenizer, template, tool_template, reasons=reasons, why_no_tools=why)
    return Text(tokenizer, template, tool_template, FORMS[form], reasons)


def _form_of(template: ChatTemplate) -> str | None:
    """None if it has a form of its own, such as Mistral's. A model that was trained on none is taught `pythonic`."""
    if form := form_of_template(template.source):
        return form
    if (sample := probes.sample_call(template)) is None:
        return "pythonic"
    return "pythonic" if ReplyReader(FORMS["pythonic"], {"f": {}}).read(sample, final=True).calls else None
