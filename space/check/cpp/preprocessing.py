"""Removes what would stop the parser: margins, comments, `#if` and macros with parameters.

Every line stays where it was.
"""

import re
from dataclasses import dataclass

# Line numbers, as an editor or `grep -n` prints them; and the marks of a quotation or a patch.
_NUMBERED = re.compile(
    rb"(?m)(?:^ {0,8}(?:\S{1,200}\.\w{1,4}[:-])?\d+(?:[:|-]|\s\||(?=\s)(?! *[,>*]| /\s)).*\n){3,}"
)
_NUMBER = re.compile(rb"(?m)^ *(?:\S+?\.\w+[:-])?\d+(?:[:|-]| \|)?")
_QUOTED = re.compile(rb"(?m)(?:^>(?: .*)?\n){3,}")
_REPLACED = re.compile(rb"(?m)(?:^-.*\n)+(\+)?|^\+")
_NO_STATEMENT = re.compile(rb"(?m)(?:^(?![ \t]*#[ a-z])[^;{}\n]*+\n)++")
_COMMENT = re.compile(rb"//[^\n]*|(?<![\w\"])/\*(?:(?!\*/|```|/\*[^/]).)*+\*/", re.DOTALL)
# What the grammar misreads: casts among template arguments, CUDA's extensions, and Markdown.
_NOISE = re.compile(
    rb"\b(static_cast<[\w: ]{1,40}>|int|size_t)(?=\()|<<<[^;<]{0,300}>>>|`+(c\w*\+*$)?"
    rb"|\b(__(global|device|host|forceinline)__|CUT(LASS|E)_(HOST_)?DEVICE)\b|(?<=[a-z])'(?=[a-z])",
    re.MULTILINE,
)
_DIRECTIVE = re.compile(rb"\s*#\s*(if|ifdef|ifndef|elif|else|endif|define|undef)\b(.*)")
_MACRO = re.compile(rb"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)\(([\w\s,.\\]*)\)((?:.*\\\n)*.*)")
_ARGUMENT = rb"(?:[^(),]|\((?:[^()]|\([^()]*\))*+\))++"


def strip_markup(text: bytes) -> bytes:
    """Remove margins, comments and Markdown. Of a patch, this keeps the new lines."""
    text = _QUOTED.sub(lambda run: re.sub(rb"(?m)^>", b"", run[0]), text + b"\n")
    text = _NUMBERED.sub(lambda run: _NUMBER.sub(b"", run[0]), text)
    text = _REPLACED.sub(lambda run: _blank(run) if run[0].endswith(b"+") else run[0], text)
    text = re.sub(rb"`(\w+ ?= ?\w+::[^`;\n]+);?`", rb"using \1;", _COMMENT.sub(_blank, text))
    text = _NO_STATEMENT.sub(_keep_the_end, text)
    return _NOISE.sub(_blank, re.sub(rb"(?<=[<,])(\s*+)\.\.\.(?=\s*[,>])", rb"\1__omitted", text))


def _keep_the_end(run: re.Match[bytes]) -> bytes:
    """Drop a build's log, which is slow to parse, but not a statement that starts at its end."""
    lines = run[0].split(b"\n")
    return b"\n".join([b""] * (len(lines) - 200) + lines[-200:])


def _blank(found: re.Match[bytes]) -> bytes:
    return b"\n" * found[0].count(b"\n") + b" "


@dataclass
class _Conditional:
    splits_a_statement: bool
    is_live: bool = True
    is_settled: bool = False  # a branch so far was certainly taken


def conditions_with_else(text: bytes) -> list[bytes]:
    """Return the distinct tests of those `#if` lines that choose between several branches."""
    opened: list[bytes] = []
    found: dict[bytes, None] = {}
    for directive in filter(None, map(_DIRECTIVE.match, text.split(b"\n"))):
        if directive[1].startswith(b"if"):
            opened.append(b" ".join(directive[0].split()))
        elif directive[1] == b"endif":
            del opened[-1:]
        elif directive[1].startswith(b"el") and opened:
            found[opened[-1]] = None
    return list(found)


def select_branches(text: bytes, guess: bool, assumed: bytes | None = None) -> bytes:
    """Drop the branches that the text's own `#define`s rule out, and keep all others.

    Inside a statement only one branch can stay, so there an unknown condition is `guess`. So is
    the condition `assumed`, wherever it stands.
    """
    defined = {b"0": b"0", b"1": b"1"}
    levels: list[_Conditional] = []
    lines, previous = text.split(b"\n"), b""
    for index, line in enumerate(lines):
        found = _DIRECTIVE.match(line)
        word, rest = (found[1], found[2].strip()) if found else (b"", b"")
        if word.startswith(b"if"):
            levels.append(_Conditional(previous.endswith((b",", b"<", b"="))))
        if word == b"endif":
            del levels[-1:]
        elif word in (b"define", b"undef"):
            name, value = rest.replace(b"\t", b" ").partition(b" ")[::2]
            if defined.pop(name, None) is None and word == b"define":
                defined |= (
                    {name: value.strip()} if all(c.is_live and c.is_settled for c in levels) else {}
                )
        elif word and levels:
            level, truth = levels[-1], _test(word, rest, defined)
            if truth is None and (level.splits_a_statement or b" ".join(line.split()) == assumed):
                truth = guess
            level.is_live = not level.is_settled and truth is not False
            level.is_settled |= truth is True
        if word not in (b"", b"define") or not all(level.is_live for level in levels[-30:]):
            lines[index] = b""
        previous = lines[index].strip() or previous
    return b"\n".join(lines)


def _test(word: bytes, rest: bytes, defined: dict[bytes, bytes]) -> bool | None:
    """Return the outcome of `#ifdef X`, `#if !X`, `#if X == 2` and the like, or None."""
    found = re.fullmatch(rb"(!?)(defined[ (]+)?(\w+)\)?(?: *== *(\d+))?", rest)
    if not found or found[3] not in defined:
        return True if word == b"else" else None
    value = b"1" if found[2] or word.endswith(b"def") else defined[found[3]]
    truth = value == found[4] if found[4] else value != b"0"
    return truth != bool(found[1] or word == b"ifndef") if value.isdigit() else None


def expand_macros(text: bytes) -> bytes:
    """Write out the calls of each macro with parameters. Uncalled, a macro becomes a template."""
    macros = {found[1]: found for found in _MACRO.finditer(text)}
    called, room = set[bytes](), 4 << 20

    def expand(call: re.Match[bytes]) -> bytes:
        nonlocal room
        if call[1] or room < 0:
            return call[0]
        macro = macros[call[2]]
        called.add(call[2])
        values = re.findall(_ARGUMENT, call[3].replace(b"\n", b" "))
        names = re.findall(rb"\w+", macro[2])
        bound = dict(zip(names, map(bytes.strip, values), strict=False))
        bound[b"__VA_ARGS__"] = b",".join(values[len(names) :])
        body = re.sub(rb"\w+", lambda word: bound.get(word[0], word[0]), macro[3])
        room -= len(body)
        return re.sub(rb"\s*##\s*", b"", b" ".join(body.split(b"\\\n"))) + _blank(call)

    def remove(macro: re.Match[bytes]) -> bytes:
        names = b", ".join(b"class " + name for name in re.findall(rb"\w+", macro[2]))
        template = b"template <%s> void _() { %s; }" % (names, macro[3].replace(b"\\\n", b"\n"))
        return _blank(macro) if macro[1] in called else template + b"\n" * macro[2].count(b"\n")

    call = rb"(#[ \t]*define(?:.*\\\n)*.*)|\b(%s) ?\(((?:%s|,)*+)\)"
    for _ in range(4 if macros else 0):  # macros call each other
        text = re.sub(call % (b"|".join(macros), _ARGUMENT), expand, text)
    return _MACRO.sub(remove, text)
