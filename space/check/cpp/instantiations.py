"""Lists the instantiations of some templates in a text, with their arguments evaluated."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator

from tiletune.errors import TiletuneError
from tiletune.space.check.cpp.diagnostics import Log
from tiletune.space.check.cpp.evaluation import Evaluator, Frame
from tiletune.space.check.cpp.scopes import Scope, Source, Use, parse_argument
from tiletune.space.check.cpp.terms import Instantiation, Term, as_term

MOST_INSTANTIATIONS = 1000
MOST_MEANINGS = 8  # of one alias


class Instantiations:
    """The instantiations of the templates whose names match the pattern `templates`."""

    def __init__(self, log: Log, templates: str) -> None:
        self._log, self._templates = log, re.compile(templates)
        # The rest of a long build log is slow to parse, and holds nothing.
        has_code = re.search(rb"using|typedef|#define|(%s)\s*<" % templates.encode(), log.source)
        self._source = Source(log.source if has_code else b"", templates)
        self._line_ends = [end.start() for end in re.finditer(b"\n", log.source)]
        kernels = [use for use in self._source.uses if self._templates.fullmatch(use.name)]
        _refuse_too_many(len(kernels))
        self._positions = sorted(use.position for use in kernels)
        self._homes = dict.fromkeys(use.scope.template for use in kernels)

        # A kernel may be inside the text's own templates, whose uses then give its arguments.
        by_name: dict[str, list[Use]] = defaultdict(list)
        for use in self._source.uses:
            by_name[use.name].append(use)
        self._uses: dict[Scope | None, list[Use]] = defaultdict(list)
        for use in kernels:  # the list grows
            self._uses[use.scope.template].append(use)
            header = use.scope.template
            while header:
                kernels += by_name.pop(header.name, []) if header.name != use.name else []
                header = header.parent and header.parent.template

    def in_source(self) -> Iterator[list[Instantiation]]:
        """Yield the source's instantiations, once for each meaning of its ambiguous aliases."""
        for choice in range(MOST_MEANINGS):
            evaluator = Evaluator(self._source, self._positions, choice)
            yield list(self._expand(evaluator))
            if choice + 1 >= evaluator.choices:
                return
        raise TiletuneError(f"an alias has over {MOST_MEANINGS} meanings; paste one version")

    def in_messages(self) -> list[Instantiation]:
        """Return those that a compiler's messages spell out, read with the source's aliases."""
        evaluator, root = Evaluator(self._source, self._positions, 0), self._source.root
        mentions = self._log.mentions(self._templates.pattern)
        distinct = {(name, text): line for name, text, line in mentions}
        found = []
        for (name, text), line in list(distinct.items())[:MOST_INSTANTIATIONS]:
            evaluator.start(len(self._log.source), search_everywhere=True)
            use = Use(name, parse_argument(text), root, 0)
            found.append(self._evaluate(use, line, Frame(root, {}), evaluator))
        return list(filter(None, found))

    def _expand(self, evaluator: Evaluator) -> Iterator[Instantiation]:
        pending: list[tuple[Scope | None, Frame]] = [(None, Frame(self._source.root, {}))]
        unused, seen = dict(self._homes), set()
        while pending:
            header, frame = pending.pop(0)
            unused.pop(header, None)
            for use in self._uses.get(header, ()):
                evaluator.start(use.position)
                line = bisect.bisect_left(self._line_ends, use.position) + 1
                found = self._evaluate(use, line, Frame(use.scope, frame.arguments), evaluator)
                if found and (self._templates.fullmatch(use.name) or found.failure):
                    yield found
            for identity, instance in evaluator.instances.items():
                if instance.scope in self._uses and identity not in seen:
                    seen.add(identity)
                    pending.append((instance.scope, instance))
            evaluator.instances.clear()
            _refuse_too_many(len(seen))
            if unused and not pending:  # a template that nothing instantiates has no arguments
                pending.append((unused.popitem()[0], Frame(self._source.root, {})))

    def _evaluate(
        self, use: Use, line: int, frame: Frame, evaluator: Evaluator
    ) -> Instantiation | None:
        """Returns None for a use that the compiler would discard."""

        def nearby(path: str) -> Term | int:
            evaluator.start(use.position)
            found: Term | int = 0
            try:
                for name in path.split("::"):
                    found = evaluator.look_up(name, None, frame, as_term(found) if found else None)
            except (TiletuneError, RecursionError):
                return Term(path)
            return found

        if use.node is None:
            failure = "its `<` is never closed, or what follows is not C++; paste it whole"
            return Instantiation(Term(use.name), line, failure)
        try:
            if evaluator.is_discarded(frame):
                return None
            term = as_term(evaluator.value(use.node, frame))
        except TiletuneError as error:
            return Instantiation(Term(use.name), line, str(error))
        except RecursionError:
            return Instantiation(Term(use.name), line, "its templates are nested too deeply")
        while term.name != use.name and term.owner:  # as in Builder<...>::CollectiveOp
            term = term.owner
        meanings = tuple(f"{name} = {text}" for name, text in evaluator.meanings.items())
        return Instantiation(term, line, None, meanings, nearby)


def _refuse_too_many(count: int) -> None:
    if count > MOST_INSTANTIATIONS:
        raise TiletuneError(
            f"the text has over {MOST_INSTANTIATIONS:,} instantiations; paste fewer"
        )
