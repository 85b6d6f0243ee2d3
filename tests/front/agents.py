"""A scripted model for coding agents. It calls one tool, and then repeats what the tool returned."""

import contextlib
import re
from itertools import takewhile
from operator import eq
from pathlib import Path

from muster.configs.server import ServerSettings
from muster.front.replies.calls import Call
from muster.front.replies.reader import open_reasoning
from muster.front.text import chat_template
from muster.front.text.language import load_text
from tests.front.harness import EOS, Front, geometry, smollm_folder

BUILT_IN = sorted(file.stem for file in Path(chat_template.__file__).with_name("templates").glob("*.jinja"))
QUESTION = "What does note.txt say?"
NOTE = "The password is plum-4711."
THOUGHT = "I should look."
PAGE_TOKENS = 64


def shared_length(first, second):
    return len(list(takewhile(bool, map(eq, first, second))))


class ToolUser:
    """In place of a front's engine. It counts as cached the whole pages that a prompt shares with an earlier one."""

    def __init__(self, front, tool, arguments):
        self._front, self._call, self._open = front, Call.of(tool, arguments), front.engine.open
        self.turns = []  # of the tool loop: the prompt's text, its tokens, and how many of those were cached
        self._seen = []

    def open(self, requests):
        ((ids, _),) = requests
        text = self._front.text
        prompt = text.tokenizer.decode(ids)
        in_loop = QUESTION in prompt and re.search(rf'"name": "{self._call.name}"|### {self._call.name}\n', prompt)
        reply = NOTE if NOTE in prompt else text.tool_form.write([self._call]) if in_loop else "A note"
        if open_reasoning(prompt[-20:]):
            reply = f"{THOUGHT}</think>{reply}"
        self._front.engine.scripts = [[*text.tokenizer.encode(reply), EOS]]
        (stream,) = self._open(requests)
        shared = max((shared_length(ids, earlier) for earlier in self._seen), default=0)
        stream.cached = shared - shared % PAGE_TOKENS
        self._seen.append(ids)
        if in_loop:
            self.turns.append((prompt, len(ids), stream.cached))
        return [stream]


@contextlib.contextmanager
def front_with(template, **settings):
    """`template` is as for --chat-template."""
    text = load_text(smollm_folder(), geometry(), ServerSettings(chat_template=template), "model")
    with Front(text, **settings) as front:
        front.engine.max_request_tokens = 131072
        yield front


@contextlib.contextmanager
def calling(front, tool, arguments):
    model = ToolUser(front, tool, arguments)
    front.engine.open = model.open
    try:
        yield model
    finally:
        del front.engine.open
