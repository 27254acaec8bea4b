"""What counts as a secret in a command or a variable, and the same text without it.

This file also travels to the hosts, so it uses only the standard library of Python 3.9.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

MASK = "[masked]"

# The names of variables. Any value under such a name is taken for a secret.
_PASSWORD_VARIABLE = re.compile(r"SECRET|PASS(WORD|WD|PHRASE)", re.IGNORECASE)
_TOKEN_VARIABLE = re.compile(
    r"(TOKEN|KEY|CREDENTIAL|CRED|AUTH|AUTHORIZATION|COOKIE|(^|_)(PASS|PAT))S?(?![A-Z])", re.IGNORECASE
)
_WEBHOOK_NAME = re.compile(r"HOOK|SLACK|DISCORD|(^|_)DSN", re.IGNORECASE)

# The names of a command's options. They must end in the telling word, since a trainer has many options such as
# `tokenizer_path` and `tokens_per_step`, and what is masked in a command is masked in the job's output too.
_PASSWORD_OPTION = re.compile(r"(secret|pass(word|wd|phrase)|(\b|_)(pass|pwd))[_-]?\d*$", re.IGNORECASE)
_TOKEN_OPTION = re.compile(
    r"(token|credentials?|auth|authorization|cookie|signature|(\b|_)(pat|sig)"
    r"|(api|access|secret|private|auth|account|license|wandb)[_.-]?key)[_-]?(\d*|id|value)$",
    re.IGNORECASE,
)
_KEY_OPTION = re.compile(r"key$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d)[\w+/=-]{16,}")
_PLAIN = re.compile(r"(?i:true|false|none|null)|[\d.e+-]{1,12}|(?:/|\./|~/|gs://)[\w/.-]*")
_REFERENCE = re.compile(r"\$[\w({]|`|\{launch\}$|\[masked\]$")  # stands for a value, and is not one

_VALUE = r"""(?:\\?"(?P<double>[^"\n]*?)\\?"|'(?P<single>[^'\n]*)'|(?P<bare>[^\s"'\\;&|]+))"""
_JOINT = r"""(?:=| = |\\?["']:\s*|(?P<colon>: +)|(?P<space>(?:[ \t]|\\\n)+)(?!-))"""
_NAMED = re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]+){_JOINT}{_VALUE})""")
_ADDRESS = re.compile(r"""https?://[^\s"'\\;|]+""")
_WEBHOOK_ADDRESS = re.compile(r"://hooks?\.|webhook|/hooks/|chat\.googleapis\.com|hc-ping\.com|telegram\.org/bot")
_BY_SHAPE = (
    re.compile(r"://[^/\s:@]*:([^/\s]+)@"),
    re.compile(r"https?://([\w-]{16,})@"),
    re.compile(r"""(?i)(?:\bbearer|\bauthorization: *(?:basic|token)|-(?:key|token):) +([^\s"'\\]{8,})"""),
    re.compile(r"""\bcurl\b[^\n;|&]{0,500}? (?:-u|--user) +["']?[^\s:]+:([^\s"']+)"""),
    re.compile(r"""\bwandb login(?: +--\S+)* +["']?(\w[\w-]{7,})"""),
    re.compile(r"""\blogin\b[^\n;|&]{0,500}? -p +["']?([^\s"']+)"""),
    re.compile(r"""\$\{\w*(?:TOKEN|SECRET|PASSWORD|_KEY):?[-=]([^}\s]+)\}"""),
    re.compile(r"\b((?:hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-|AIza|ya29\.)(?=[\w.-]*[A-Z])[\w.-]{24,})"),
)


def mask_text(text: str) -> str:
    """A command, a script or a message, without its secrets. Masking it again changes nothing."""
    return _without(text, _spans(text))


def mask_words(words: Sequence[str]) -> list[str]:
    """A program's arguments without their secrets. An option and its value may be two of them."""
    return [_without(word, spans) for word, spans in _spans_by_word(words)]


def secrets_in_words(words: Sequence[str]) -> list[str]:
    return [word[start:end] for word, spans in _spans_by_word(words) for start, end in spans]


def secrets_in_variable(name: str, value: str) -> list[str]:
    """The whole value, if the name says that it is a secret, and those parts of it that look like one."""
    is_count = value.isdigit() and len(value) <= 12  # as in MAX_TOKENS
    whole = _PASSWORD_VARIABLE.search(name) or (_TOKEN_VARIABLE.search(name) and not is_count)
    found = [value] if whole or _is_webhook(name, value) else []
    return found + [value[start:end] for start, end in _spans(value)]


def holds_secret(name: str, value: str) -> bool:
    return bool(secrets_in_variable(name, value))


def _is_webhook(name: str, value: str) -> bool:
    """Whoever knows such an address can post to it."""
    return bool(_WEBHOOK_NAME.search(name) and _ADDRESS.match(value))


def _is_secret_option(name: str, value: str) -> bool:
    if not value or _REFERENCE.match(value):
        return False
    if _PASSWORD_OPTION.search(name) or _is_webhook(name, value):
        return True
    if _PLAIN.fullmatch(value):
        return False
    return bool(_TOKEN_OPTION.search(name) or (_KEY_OPTION.search(name) and _RANDOM.fullmatch(value)))


def _spans(text: str) -> list[tuple[int, int]]:
    spans = [match.span() for match in _ADDRESS.finditer(text) if _WEBHOOK_ADDRESS.search(match[0])]
    for shape in _BY_SHAPE:
        spans += [match.span(1) for match in shape.finditer(text) if not _REFERENCE.match(match[1])]
    for match in _NAMED.finditer(text):
        if match["space"] and not match["name"].startswith("-"):
            continue  # two words of a sentence
        form = next(form for form in ("double", "single", "bare") if match[form] is not None)
        if match["colon"] and not _RANDOM.fullmatch(match[form]):
            continue  # as in "token: expired"
        if _is_secret_option(match["name"], match[form]):
            spans.append(match.span(form))
    return spans


def _spans_by_word(words: Sequence[str]) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    for index, word in enumerate(words):
        before = words[index - 1] if index else ""
        is_value = re.fullmatch(r"-[\w.-]+", before) and not word.startswith("-")
        is_login = list(words[max(0, index - 2) : index]) == ["wandb", "login"] and not word.startswith("-")
        option = re.fullmatch(r"(-[\w.-]+)=(.*)", word, re.DOTALL)  # with no shell, its value runs to the end
        if is_login or (is_value and _is_secret_option(before, word)):
            yield word, [(0, len(word))]
        elif option and _is_secret_option(option[1], option[2]):
            yield word, [option.span(2)]
        else:
            yield word, _spans(word)


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    kept, at = [], 0
    for start, end in sorted(spans):
        if start >= at:
            kept += [text[at:start], MASK]
        at = max(at, end)
    return "".join(kept) + text[at:]
