"""Finding a model's chat template, and rendering it as transformers does."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from muster.errors import ConfigError
from muster.front.replies.forms import form_of_template
from muster.front.text.tokenizer import Tokenizer

_BUILT_IN = Path(__file__).with_name("templates")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> jinja2.Environment:
    # A template comes with a download, so it runs in the sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class ChatTemplate:
    """`origin` says, for people, where the source came from."""

    def __init__(self, source: str, origin: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self.origin = origin
        self._named_tokens = named_tokens
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.variables = frozenset(name.name for name in tree.find_all(jinja2.nodes.Name))
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template ({origin}) is not valid Jinja: line {error.lineno}: {error.message} "
                "(--chat-template chooses another)"
            ) from error

    def render(self, variables: dict[str, Any]) -> str:
        return self._template.render(self._named_tokens | variables)


def find_templates(
    folder: Path, tokenizer: Tokenizer, choice: str | None, model_type: str, name: str, carried: str | None = None
) -> tuple[ChatTemplate, ChatTemplate] | None:
    """The template for plain chat and the one for tools: the user's, else the checkpoint's, else a built-in one."""
    tokens = tokenizer.named_tokens
    if choice is not None:
        plain = _chosen(choice, carried, tokens)
        return plain, plain
    shipped = _shipped(folder, tokenizer)
    if "default" not in shipped:
        if (known := _known(tokenizer, model_type, name)) is None:
            return None
        plain = _built_in(known, tokens, ", as the checkpoint has none")
        return plain, plain
    plain = ChatTemplate(*shipped["default"], tokens)
    if "tool_use" in shipped:
        return plain, ChatTemplate(*shipped["tool_use"], tokens)
    if "tools" not in plain.variables and form_of_template(plain.source) == "deepseekv31":
        return plain, _built_in("deepseek-v3.1", tokens)  # its own leaves the prescribed tools section to the caller
    return plain, plain


def _built_in(name: str, tokens: dict[str, str], why: str = "") -> ChatTemplate:
    return ChatTemplate(_read(_BUILT_IN / f"{name}.jinja"), f"the built-in {name}{why}", tokens)


def _chosen(choice: str, carried: str | None, tokens: dict[str, str]) -> ChatTemplate:
    names = sorted(file.stem for file in _BUILT_IN.glob("*.jinja"))
    if choice in names:
        return _built_in(choice, tokens)
    try:
        source = _read(Path(choice).expanduser()) if carried is None else carried
    except ConfigError as error:
        raise ConfigError(f"{error}; --chat-template takes a Jinja file or one of {', '.join(names)}") from error
    template = ChatTemplate(source, choice, tokens)
    if "messages" not in template.variables:
        raise ConfigError(f"--chat-template {choice} is no chat template: it never uses `messages`")
    return template


def _shipped(folder: Path, tokenizer: Tokenizer) -> dict[str, tuple[str, str]]:
    """The source and origin of the checkpoint's templates, by name."""
    listed = tokenizer.config.get("chat_template")
    entries = listed if isinstance(listed, list) else [{"name": "default", "template": listed}]
    found = {
        str(entry.get("name")): (entry["template"], "the checkpoint's tokenizer_config.json")
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str) and entry["template"]
    }
    for name, file in (("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")):
        if (folder / file).is_file():
            found[name] = _read(folder / file), f"the checkpoint's {file}"
    return found


def _known(tokenizer: Tokenizer, model_type: str, name: str) -> str | None:
    name = name.lower()
    if model_type == "deepseek_v4":
        return "deepseek-v4"
    if model_type == "deepseek_v32":
        return "deepseek-v3.1" if re.search(r"v3[._]?2[-_]exp", name) else "deepseek-v3.2"
    if model_type == "deepseek_v3":
        return "deepseek-v3.1" if re.search(r"v3[._]?1(?!\d)", name) else "deepseek-v3"
    if model_type.startswith("glm"):
        return "glm-5"
    # Many unrelated models share the type "llama", so their vocabulary has to tell.
    if tokenizer.id_of("<|start_header_id|>") is not None:
        return "llama-3"
    if model_type.startswith("qwen") or tokenizer.id_of("<|im_start|>") is not None:
        return "chatml"
    return None


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"the chat template {file} cannot be read ({getattr(error, 'strerror', error)})") from error
