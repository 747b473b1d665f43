"""Lists the instantiations of some templates in a text, with their arguments evaluated."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tree_sitter import Node

from tiletune.errors import TiletuneError
from tiletune.space.check.cpp.evaluation import Evaluator, Frame
from tiletune.space.check.cpp.scopes import Scope, Source, parse_argument
from tiletune.space.check.cpp.terms import Instantiation, Term, Value, as_term

MOST_INSTANTIATIONS = 1000
MOST_MEANINGS = 8  # of one alias


class Instantiations:
    """The instantiations of the templates whose names match the pattern `templates`."""

    def __init__(self, text: bytes, templates: str, is_report: bool) -> None:
        self._source = source = Source(text)
        self._is_report = is_report
        self._line_ends = [end.start() for end in re.finditer(b"\n", text)]
        self._templates = {name for name in source.uses if re.fullmatch(templates, name)}
        uses = sorted((at, name) for name in self._templates for at in source.uses.pop(name))
        named_only = re.compile(rb"[^<]*<\s*__omitted\s*>")  # as in "Gemm<...> fails"
        uses = [use for use in uses if not named_only.match(text, use[0])]
        refuse_too_many(len(uses))
        self._positions = [position for position, _ in uses]
        self._homes = dict.fromkeys(source.scope_at(at).template for at in self._positions)

        # A kernel may be inside the text's own templates, whose uses then give its arguments.
        self._uses: dict[Scope | None, list[tuple[str, int, Node | None, Scope]]] = defaultdict(
            list
        )
        for position, name in uses:  # the list grows
            scope = source.scope_at(position)
            header, node = scope.template, source.parse_use(position)
            if node or name in self._templates:
                self._uses[header].append((name, position, node, scope))
            while header:
                if header.name != name:
                    uses += [(at, header.name) for at in source.uses.pop(header.name, ())]
                header = header.parent and header.parent.template

    def in_source(self) -> Iterator[list[Instantiation]]:
        """Yield the source's instantiations, once for each meaning of its ambiguous aliases."""
        for choice in range(MOST_MEANINGS):
            evaluator = Evaluator(self._source, self._positions, choice, self._is_report)
            yield list(self._expand(evaluator))
            if choice + 1 >= evaluator.choices:
                return
        raise TiletuneError(f"an alias has over {MOST_MEANINGS} meanings; paste one version")

    def in_messages(self, mentions: Iterable[tuple[str, bytes, int]]) -> list[Instantiation]:
        """Evaluate those that a compiler's messages spell out, with the source's aliases."""
        evaluator = Evaluator(self._source, self._positions, 0, self._is_report)
        distinct = {(name, text): line for name, text, line in mentions}
        root, found = Frame(self._source.root, {}), []
        for (name, text), line in list(distinct.items())[:MOST_INSTANTIATIONS]:
            evaluator.start(len(self._source.text), search_everywhere=True)
            found.append(_evaluate(name, parse_argument(text), line, root, evaluator))
        return list(filter(None, found))

    def aliases(self) -> dict[str, Instantiation]:
        """Return the last meaning of each of the text's aliases and constants."""
        evaluator, found = Evaluator(self._source, [], 0, False), {}
        for name, homes in list(self._source.homes.items())[:MOST_INSTANTIATIONS]:
            last = max(
                (each for home in homes for each in home.definitions[name]),
                key=lambda d: d.position,
            )
            evaluator.start(last.position)
            line = bisect.bisect_left(self._line_ends, last.position) + 1
            if each := _evaluate(name, last.value, line, Frame(last.scope, {}), evaluator):
                found[name] = each
        return found

    def _is_deduced(self, header: Scope) -> bool:
        """Whether a call leaves this template's arguments to the compiler, so they are unknown."""
        overloads = header.parent.definitions.get(header.name, ()) if header.parent else ()
        return header.name in self._source.called and all(each.template for each in overloads)

    def _expand(self, evaluator: Evaluator) -> Iterator[Instantiation]:
        root = Frame(self._source.root, {})
        pending: list[tuple[Scope | None, Frame]] = [(None, root)]
        pending += [(header, root) for header in self._uses if header and self._is_deduced(header)]
        unused, seen = dict(self._homes), set()
        while pending:
            header, frame = pending.pop(0)
            unused.pop(header, None)
            for name, position, node, scope in self._uses.get(header, ()):
                evaluator.start(position)
                line = bisect.bisect_left(self._line_ends, position) + 1
                found = _evaluate(name, node, line, Frame(scope, frame.arguments), evaluator)
                if found and (name in self._templates or found.failure):
                    yield found
            for identity, instance in evaluator.instances.items():
                if instance.scope in self._uses and identity not in seen:
                    seen.add(identity)
                    pending.append((instance.scope, instance))
            evaluator.instances.clear()
            refuse_too_many(len(seen))
            if unused and not pending:  # a template that nothing instantiates has no arguments
                pending.append((unused.popitem()[0], root))


def _evaluate(
    name: str, node: Node | None, line: int, frame: Frame, evaluator: Evaluator
) -> Instantiation | None:
    """Returns None for a use that the compiler would discard."""
    position = evaluator.position

    def nearby(text: str) -> Value:
        evaluator.start(position)
        parsed = parse_argument(text.encode())
        try:
            return evaluator.value(parsed, frame) if parsed else Term(text)
        except RecursionError:
            return Term(text)

    if node is None:
        failure = "its `<` is never closed, or what follows is not C++; paste it whole"
        return Instantiation(Term(name), line, failure)
    try:
        if evaluator.is_discarded(frame):
            return None
        term = as_term(evaluator.value(node, frame))
    except RecursionError:
        failure = "its aliases are defined through themselves, or nested too deeply"
        return Instantiation(Term(name), line, failure)
    meanings = tuple(f"{name} = {text}" for name, text in evaluator.meanings.items())
    return Instantiation(term, line, None, meanings, nearby)


def refuse_too_many(count: int) -> None:
    if count > MOST_INSTANTIATIONS:
        raise TiletuneError(f"the text has over {MOST_INSTANTIATIONS:,} kernels; paste fewer")
