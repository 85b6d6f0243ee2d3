"""Whether a request asks the model to think, as the variables of a chat template."""

from typing import Any

from muster.errors import RequestError
from muster.front.text import probes
from muster.front.text.chat_template import ChatTemplate
from muster.front.text.probes import LEVELS, SWITCHES

_EFFORTS = ("none", *LEVELS)


def with_thinking(given: dict[str, Any], effort: str | None, template: ChatTemplate, reasons: bool) -> dict[str, Any]:
    """The request's variables, with the switches and the effort as this template knows them."""
    variables = {name: value for name, value in given.items() if name not in SWITCHES}
    switches = {name: given[name] for name in SWITCHES if given.get(name) is not None}
    if any(switch not in (True, False) for switch in switches.values()):  # a template takes "false" for true
        message = f"in chat_template_kwargs, {' and '.join(SWITCHES)} must be true or false"
        raise RequestError(message, param="chat_template_kwargs")
    param = "chat_template_kwargs" if switches or effort is None else "reasoning_effort"
    has_levels = "reasoning_effort" in template.variables
    if effort is None and has_levels and given.get("reasoning_effort") in _EFFORTS:
        effort = given["reasoning_effort"]

    asked = [bool(switch) for switch in switches.values()]
    if effort is not None:
        if effort not in _EFFORTS:  # or "off" would turn thinking on
            raise RequestError(f"reasoning_effort must be one of {', '.join(_EFFORTS)}", param="reasoning_effort")
        level = _level(effort, template) if has_levels else None
        variables.pop("reasoning_effort", None)
        if level is not None:
            variables["reasoning_effort"] = level
        elif effort == "none" and template.variables.isdisjoint(SWITCHES) and (reasons or has_levels):
            message = "reasoning_effort none is not supported: this model's chat template has no setting for it"
            raise RequestError(message, param="reasoning_effort", code="unsupported_parameter")
        asked.append(effort != "none")
    if not asked:
        return variables
    if not asked[0] and probes.always_thinks(template):
        message = "this model's chat template always thinks, so thinking cannot be turned off"
        raise RequestError(message, param=param, code="unsupported_parameter")
    return variables | {name: bool(switches.get(name, asked[0])) for name in SWITCHES}


def _level(effort: str, template: ChatTemplate) -> str | None:
    """The nearest that the template knows; of two, the higher."""
    if effort == "none":
        return effort if probes.knows_no_effort(template) else None
    known = reversed(probes.effort_levels(template))
    return min(known, key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)), default=None)
