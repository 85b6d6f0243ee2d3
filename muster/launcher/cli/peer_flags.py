"""Sets aside the flags that click does not know, which it would refuse one at a time, for the settings to judge."""

from collections import deque

import click

from muster.configs.fields import dashed
from muster.configs.foreign_flags import rule_for

_SET_ASIDE = "muster.set_aside"
_NAMES = "--served-model-name"
_MODEL = {"--model", "--model-path"}


class SettingsCommand(click.Command):
    """For a command with `setting_options`, which reads the peers' flags and names all unknown ones at once."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {name: one for one in self.get_params(ctx) if isinstance(one, click.Option) for name in one.opts}
        own |= {name: one for one in list(own.values()) for name in one.secondary_opts}
        waiting = deque(args)
        kept: list[str] = []
        aside: dict[str, object] = {}
        names: list[str] = []
        has_model = False
        while waiting and waiting[0] != "--" and (ctx.allow_interspersed_args or _is_flag(waiting[0])):
            if not _is_flag(word := waiting.popleft()):
                kept.append(word)
                has_model = True
                continue
            typed, equals, value = word.partition("=")
            flag = typed if typed in own else typed.replace("_", "-")
            has_model |= flag in _MODEL
            if flag not in own:
                aside[typed] = value if equals else _value_of(typed, waiting, ctx)
            elif flag == _NAMES and not equals and waiting:
                names = [waiting.popleft(), *_words(waiting)]
            else:
                kept.append(flag + equals + value)
                kept += [waiting.popleft()] if waiting and not (equals or own[flag].is_flag) else []
        words = list(waiting)[1:]
        # Without an engine, a single word after -- can be MODEL.
        if "--engine" in own and (has_model or words[1:] or any(each.partition("=")[0] == "--engine" for each in kept)):
            aside["--engine-args"] = words or None
            waiting.clear()
        if names[1:] and not has_model and not waiting:  # vLLM takes several names, but MODEL may come last
            kept.append(names.pop())
        if names:
            aside[_NAMES] = names
        ctx.meta[_SET_ASIDE] = aside
        return super().parse_args(ctx, [*kept, *waiting])


def set_aside(context: click.Context) -> dict[str, object]:
    return context.meta.get(_SET_ASIDE, {})


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def _words(waiting: deque[str]) -> list[str]:
    words = []
    while waiting and waiting[0] != "--" and not _is_flag(waiting[0]):
        words.append(waiting.popleft())
    return words


def _value_of(flag: str, waiting: deque[str], context: click.Context) -> object:
    rule, following = rule_for(dashed(flag.partition(".")[0])), waiting[0] if waiting else "--"
    if rule is None:  # refused anyway; but a program's own words are not searched for more flags
        return _words(waiting) if context.allow_interspersed_args or "--" in waiting else True
    if rule.is_switch:
        return waiting.popleft() if following.lower() in ("true", "false") else True
    return "" if following == "--" or _is_flag(following) else waiting.popleft()
