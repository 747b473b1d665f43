"""Evaluates types and constant expressions through a text's aliases and templates."""

import bisect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from tree_sitter import Node

from tiletune.space.check.cpp import library
from tiletune.space.check.cpp.scopes import Definition, Scope, Source, operands, text_of
from tiletune.space.check.cpp.terms import Term, Value, as_term

MOST_STEPS = 30_000  # for one instantiation
DEEPEST = 40  # levels of aliases

_NAMES = re.compile(r"\w*identifier|template_(type|function)|nested_namespace_specifier")


class Frame(NamedTuple):
    """A scope, with the arguments of the templates around it."""

    scope: Scope
    arguments: Mapping[Scope, Mapping[str, Value]]


class Evaluator:
    """Evaluates the nodes of one source.

    A bug report may define a name twice, as may the branches of an `#if`. An evaluator takes the
    `choice`-th meaning of each such name, and counts in `choices` how many there are.

    Args:
        kernels: The positions of the text's kernels, in order.
        is_report: Whether the text has sentences between its pieces of code.

    Attributes:
        meanings: What it has taken each ambiguous name to mean.
        instances: The instances of the text's own templates that it has met.
    """

    def __init__(
        self, source: Source, kernels: Sequence[int], choice: int, is_report: bool
    ) -> None:
        self._is_report = is_report
        self._source, self._kernels, self._choice = source, kernels, choice
        self._active: list[Definition] = []
        self.choices = 1
        self.instances: dict[object, Frame] = {}
        self.start(0)

    def start(self, position: int, search_everywhere: bool = False) -> None:
        """Begin another kernel. A compiler's error does not say which scope its names are in."""
        self.position, self._everywhere, self._steps = position, search_everywhere, 0
        self.meanings: dict[str, str] = {}
        self._known: dict[tuple[Definition, int], tuple[Value, int, object]] = {}
        self._active.clear()

    def value(self, node: Node, frame: Frame) -> Value:
        self._steps += 1
        if self._steps > MOST_STEPS or len(self._active) > DEEPEST:
            raise RecursionError
        if _NAMES.fullmatch(node.type):
            return self._name(node, frame, None)
        part, inner = node.child_by_field_name, operands(node)
        text = "" if node.type == "type_descriptor" else " ".join(text_of(node)[:200].split())
        found: Value | None = None
        match node.type:
            case "type_descriptor" if len(inner) == 1:
                return self.value(inner[0], frame)
            case "type_descriptor" if inner[1].type == "abstract_pointer_declarator":
                return Term("*", (self.value(inner[0], frame),))
            case "type_descriptor":  # the grammar takes `size<0>(Tile)` for a function's type
                text = text_of(node)[:200]
            case "dependent_type" | "parenthesized_expression" | "decltype" | "initializer_list":
                found = self.value(inner[0], frame) if len(inner) == 1 else None
            case "compound_literal_expression":
                found = self.value(inner[0], frame)
            case "cast_expression":
                found = self.value(inner[-1], frame)
            case "number_literal" | "true" | "false":
                found = library.literal(text)
            case "sizeof_expression":
                found = library.call(Term("sizeof"), [self.value(inner[0], frame)])
            case "call_expression":
                found = library.call(self.value(inner[0], frame), self._values(inner[1], frame))
            case "unary_expression" | "binary_expression":
                found = library.operate(text_of(part("operator")), self._values(node, frame))
            case "conditional_expression" if len(inner) == 3:
                if isinstance(condition := self.value(inner[0], frame), int):
                    found = self.value(inner[1 if condition else 2], frame)
        return Term(text) if found is None else found

    def is_discarded(self, frame: Frame) -> bool:
        """Whether a scope lies in a branch of `if constexpr` that is not taken."""
        scope: Scope | None = frame.scope
        while scope:
            if scope.condition:
                found = self.value(scope.condition[0], frame._replace(scope=scope))
                if isinstance(found, int) and bool(found) != scope.condition[1]:
                    return True
            scope = scope.parent
        return False

    def _values(self, parent: Node | None, frame: Frame) -> list[Value]:
        values: list[Value] = []
        for node in operands(parent):
            if node.type == "parameter_pack_expansion":
                pack = as_term(self.value(node.named_children[0], frame))
                values += pack.args if pack.name == "..." else [Term(text_of(node))]
            else:
                values.append(self.value(node, frame))
        return values

    def _name(self, node: Node, frame: Frame, owner: Term | None) -> Value:
        """Evaluate `a::B<c>::d` from left to right."""
        if node.type in ("qualified_identifier", "nested_namespace_specifier", "dependent_name"):
            found: Value = owner or 0
            for index, segment in enumerate(operands(node)):
                is_global = not (index or owner) and node.children[0].type == "::"
                where = frame._replace(scope=self._source.root) if is_global else frame
                found = self._name(segment, frame if segment.named_children else where, owner)
                owner = as_term(found)
            return found
        if node.type == "decltype":
            return self.value(node, frame)
        listed = node.child_by_field_name("arguments")
        name = text_of(node.child_by_field_name("name") or node)
        found = self.look_up(name, listed and tuple(self._values(listed, frame)), frame, owner)
        is_new = listed and isinstance(found, Term) and not found.origin
        return replace(as_term(found), origin=text_of(node)) if is_new else found

    def look_up(
        self, name: str, args: tuple[Value, ...] | None, frame: Frame, owner: Term | None = None
    ) -> Value:
        """Return the value of `owner::name<args>`, where `args` is None without brackets."""
        inside = cast(Frame | None, owner and owner.members)
        if inside and (found := self._member(name, args, inside)) is not None:
            return found
        scope = None if owner else frame.scope
        while scope:
            if scope.parameters and (name in scope.parameters or f"{name}..." in scope.parameters):
                bound = frame.arguments.get(scope, {}).get(name, Term(name, owner=library.UNBOUND))
                if args is None or (template := as_term(bound)).owner == library.UNBOUND:
                    return bound
                return self.look_up(template.name, args, self._home(template.name), template.owner)
            if (found := self._member(name, args, frame._replace(scope=scope))) is not None:
                return found
            scope = scope.parent
        anywhere = self._everywhere and not owner and args is None
        if anywhere and (found := self._member(name, args, self._home(name))) is not None:
            return found
        return library.simplify(Term(name, args or (), owner))

    def _home(self, name: str) -> Frame:
        """Return the scope that defines a name if only one does, or else the outermost."""
        homes = self._source.homes.get(name, ())
        return Frame(next(iter(homes)) if len(homes) == 1 else self._source.root, {})

    def _member(self, name: str, args: tuple[Value, ...] | None, frame: Frame) -> Value | None:
        definitions = self._candidates(frame.scope, name, args)
        self._steps += len(definitions) // 100
        if not definitions:
            return self._inherited(name, args, frame)
        if self._is_report and self._kernels and args is None:  # a change shown after the code
            later = self._candidates(self._source.root, name, args)
            definitions += [each for each in later if each.position > self._kernels[-1]]
        arguments, definition = frame.arguments, None
        if args is not None:
            primaries = [each for each in definitions if not _header(each).pattern]
            definition = self._choose(name, primaries or definitions)
            bound = self._bind(_header(definition), args, arguments)
            args = (*args, *list(bound.values())[len(args) :])
            for each in (each for each in definitions if _header(each).pattern):
                pattern = " ".join(map(text_of, _header(each).pattern or ()))
                if re.search("enable_if|void_t", pattern) or not all(map(library.is_known, args)):
                    return Term(name, args)  # which of them applies cannot be told
                if (matched := self._match(_header(each), args, arguments)) is not None:
                    definition, bound = each, matched
            arguments = {**arguments, _header(definition): bound}
            identity = tuple((scope, *values.values()) for scope, values in arguments.items())
            self.instances.setdefault(identity, Frame(_header(definition), arguments))
        definition = definition or self._choose(name, definitions)
        inside = Frame(definition.scope, arguments)
        if definition.value is None:
            return Term(name, args or (), members=inside)
        # An alias's steps count each time, since they bound the size of the term.
        key, before = (definition, id(arguments)), self._steps
        if key not in self._known:
            self._active.append(definition)
            found = self.value(definition.value, inside)
            self._active.pop()
            self._known[key] = found, self._steps - before, arguments
        found, steps, _ = self._known[key]
        self._steps = before + steps
        return found

    def _candidates(self, scope: Scope, name: str, args: object) -> list[Definition]:
        """Return a scope's templates of this name if there are `args`, or else its aliases."""
        found = (
            x for x in scope.definitions.get(name, ()) if bool(x.template) == (args is not None)
        )
        return [each for each in found if each.template or each not in self._active]

    def _inherited(self, name: str, args: tuple[Value, ...] | None, frame: Frame) -> Value | None:
        guard = Definition(None, frame.scope, None, -1)
        if not frame.scope.bases or guard in self._active:
            return None
        self._active.append(guard)
        bases = (as_term(self.value(base, frame)).members for base in frame.scope.bases)
        members = (self._member(name, args, cast(Frame, base)) for base in bases if base)
        found = next((member for member in members if member is not None), None)
        self._active.pop()
        return found

    def _choose(self, name: str, definitions: list[Definition]) -> Definition:
        """Pick among one scope's definitions of a name.

        Those that an earlier kernel used are superseded by later ones. Those that follow the last
        kernel are meant for it, as in "it fails once I change the type to this".
        """
        if len(definitions) == 1:
            return definitions[0]
        definitions = sorted(definitions, key=lambda each: each.position)
        here = bisect.bisect_left(self._kernels, self.position)
        slots = [bisect.bisect_left(self._kernels, each.position) for each in definitions]
        latest = max((slot for slot in slots if slot <= here), default=min(slots))
        wanted = (latest, len(self._kernels))[: 1 + (here >= len(self._kernels) - 1)]
        meanings = {
            " ".join(text_of(each.value).split()) or f"definition {index + 1}": each
            for index, each in enumerate(definitions)
            if slots[index] in wanted
            # `using Element = Kernel::Element`, after the kernel, repeats what it was given.
            and not (slots[index] > latest and text_of(each.value).endswith(f"::{name}"))
        }
        text = list(meanings)[min(self._choice, len(meanings) - 1)]
        if len(meanings) > 1:
            self.choices, self.meanings[name] = max(self.choices, len(meanings)), text[:80]
        return meanings[text]

    def _bind(
        self, header: Scope, args: Sequence[Value], outer: Mapping[Scope, Any]
    ) -> dict[str, Value]:
        bound: dict[str, Value] = {}
        for index, (name, default) in enumerate((header.parameters or {}).items()):
            if name.endswith("..."):
                bound[name[:-3]] = Term("...", tuple(args[index:]))
            elif index < len(args):
                bound[name] = args[index]
            elif default:
                bound[name] = self.value(default, Frame(header, {**outer, header: bound}))
        return bound

    def _match(
        self, header: Scope, args: Sequence[Value], outer: Mapping[Scope, Any]
    ) -> dict[str, Value] | None:
        """Deduce a specialisation's parameters from `args`. Returns None if it does not apply."""
        bound: dict[str, Value] = {}

        def unify(pattern: Value, value: Value) -> bool:
            wanted, given = as_term(pattern), as_term(value)
            if wanted.owner == library.UNBOUND:
                return bound.setdefault(wanted.name, value) == value
            names = {library.element_of(each) or each.name.lstrip("_") for each in (wanted, given)}
            alike = len(names) == 1 and len(wanted.args) == len(given.args)
            return alike and all(map(unify, wanted.args, given.args))

        patterns = [self.value(node, Frame(header, outer)) for node in header.pattern or ()]
        return bound if all(map(unify, patterns, args)) else None


def _header(definition: Definition) -> Scope:
    return cast(Scope, definition.template)
