"""Parses C++ with tree-sitter, and lists what each scope defines and instantiates."""

import bisect
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

LONGEST_STATEMENT = 200_000  # bytes

_PARSER = Parser(Language(tree_sitter_cpp.language()))
_DEFINITION = re.compile(
    rb"\b(?:using\s+(\w+)\s*=|typedef\b|constexpr\b|const\s+int\b|int\s+const\b)"
)
# A name with template arguments, unless it heads a specialisation.
_USE = re.compile(
    rb"(>\s*+(?:struct|class)\s+)?\b(?:\w{1,80}::(?:template )?){0,8}(\w++)\s*+<(?![<=%])"
)
_MEMBER_TEMPLATE = re.compile(rb"\s*::\s*(template\s+)?\w+\s*<")
_BRACKET = re.compile(rb"[<>;]|\([^();]*\)")
_SPECIFIERS = ("type_qualifier", "storage_class_specifier")
_BODIES = ("struct_specifier", "class_specifier", "namespace_definition", "function_definition")


@dataclass(eq=False)
class Scope:
    """A namespace, class, block or template header.

    Attributes:
        parameters: A template's parameters, each with its default.
        pattern: The arguments that a specialisation matches.
        bases: Base classes, and namespaces that `using namespace` opens.
        condition: For a branch of `if constexpr`, its test and the outcome that selects it.
    """

    parent: "Scope | None" = None
    name: str = ""
    parameters: dict[str, Node | None] | None = None
    pattern: list[Node] | None = None
    bases: list[Node] = field(default_factory=list)
    condition: tuple[Node, bool] | None = None
    definitions: dict[str, list["Definition"]] = field(default_factory=lambda: defaultdict(list))

    @property
    def template(self) -> "Scope | None":
        """The innermost template header around it."""
        return self if self.parameters is not None else self.parent and self.parent.template


class Definition(NamedTuple):
    """An alias or a constant, which has a `value`; or else something whose body is `scope`."""

    value: Node | None
    scope: Scope
    template: Scope | None
    position: int


def text_of(node: Node | None) -> str:
    return ((node and node.text) or b"").decode(errors="replace")


def operands(node: Node | None) -> list[Node]:
    """Return a node's children, without punctuation and `const`."""
    children = node.named_children if node else []
    return [child for child in children if child.type != "type_qualifier"]


def parse_argument(text: bytes) -> Node | None:
    """Parse a type or a constant expression by itself. Returns None if it is neither."""
    for head in (b"using _ = ", b"int _ = "):
        root = _PARSER.parse(head + text + b"\n;").root_node
        if not root.has_error and len(statements := operands(root)) == 1:
            last = operands(statements[0])[-1]
            return last.child_by_field_name("value") or last
    return None


def closing_bracket(text: bytes, start: int) -> int | None:
    """Return the position after the `>` that closes the first `<` from `start` on."""
    depth = 0
    for mark in _BRACKET.finditer(text, start, start + LONGEST_STATEMENT):
        depth += (mark[0] == b"<") - (mark[0] == b">")
        if mark[0] == b";" or (mark[0] == b">" and not depth):
            return mark.end() if not depth else None
    return None


class Source:
    """The scopes of a text, which may be a whole file, or fragments with sentences between them.

    Attributes:
        homes: For each name, the scopes that define it.
        uses: For each name, the positions at which it stands with template arguments.
        called: The functions that are called without template arguments.
    """

    def __init__(self, text: bytes) -> None:
        self.text, self.root = text, Scope()
        self.homes: dict[str, set[Scope]] = defaultdict(set)
        self.uses: dict[str, list[int]] = defaultdict(list)
        self.called: set[str] = set()
        self._edges = [(0, 0, self.root)]  # each scope from a position on, with a rank for ties
        self._understood = bytearray(len(text))
        self._offset = 0
        self._walk(_PARSER.parse(text).root_node, self.root)
        self._spans = sorted(self._edges, key=lambda edge: edge[:2])
        for head in _DEFINITION.finditer(text):
            if not self._understood[head.start()]:
                self._recover(head.start(), head[1])
        for use in _USE.finditer(text):
            self.uses[use[2].decode()] += [] if use[1] else [use.start()]

    def scope_at(self, position: int) -> Scope:
        return self._spans[bisect.bisect(self._spans, position, key=lambda edge: edge[0]) - 1][2]

    def parse_use(self, start: int) -> Node | None:
        """Parse `A<...>` or `A<...>::B<...>` by itself, so that no error nearby can disturb it."""
        end = closing_bracket(self.text, start)
        while end and _MEMBER_TEMPLATE.match(self.text, end):
            end = closing_bracket(self.text, end)
        return parse_argument(self.text[start:end]) if end else None

    def _recover(self, start: int, alias: bytes | None) -> None:
        """Parse by itself a definition that a syntax error nearby has swallowed."""
        self._offset, statement = start, self.text[start : start + 8000].partition(b";")[0]
        for piece in (statement, statement.partition(b"\n")[0]):
            if not (root := _PARSER.parse(piece + b"\n;").root_node).has_error:
                self._walk(root, self.scope_at(start))
                return
        if alias:  # so that another definition of the name does not stand alone
            self._define(alias.decode(), root, self.scope_at(start), root)

    def _walk(self, root: Node, scope: Scope) -> None:
        pending = [(root, scope)]
        while pending:
            node, scope = pending.pop()
            children, scope = self._visit(node, scope)
            pending += [(child, scope) for child in reversed(children)]

    def _visit(self, node: Node, scope: Scope) -> tuple[list[Node], Scope]:
        """Record what a node defines. Returns the nodes to visit next, and their scope."""
        part, children = node.child_by_field_name, node.named_children
        match node.type:
            case "preproc_def":
                value = parse_argument(text_of(part("value")).replace("\\\n", " ").encode())
                self._define(text_of(part("name")), value or node, self.root, node)
            case "template_declaration":
                scope = self._open(node, scope)
                scope.parameters = dict(map(_parameter, operands(part("parameters"))))
            case "for_statement" | "for_range_loop" | "lambda_expression":
                scope = self._open(node, scope)
                _hide_variable(part("declarator"), scope)
                _hide_parameters(part("declarator"), scope)
            case "compound_statement" | "else_clause":
                scope = self._open(node, scope)
                if (
                    (around := node.parent)
                    and around.type == "if_statement"
                    and around.children[1].type == "constexpr"
                ):
                    tests = operands(around.child_by_field_name("condition"))
                    scope.condition = (tests[-1], node.type != "else_clause") if tests else None
            case kind if kind in _BODIES and part("body"):
                scope = self._open_body(node, scope)
            case _ if node.has_error:
                pass
            case "call_expression":
                self.called.update(re.findall(r"\w+$", text_of(part("function"))[-200:]))
            case "using_declaration" if children:
                if any(child.type == "namespace" for child in node.children):
                    scope.bases.append(children[-1])
                else:
                    self._define(text_of(children[-1]).split("::")[-1], children[-1], scope, node)
            case "alias_declaration" | "namespace_alias_definition" | "enumerator":
                self._define(text_of(part("name")), operands(node)[-1], scope, node)
            case "type_definition":
                self._define(text_of(part("declarator")), part("type"), scope, node)
            case "declaration" | "field_declaration":
                self._define_constants(node, scope)
        return children, scope

    def _open(self, node: Node, outer: Scope, inner: Scope | None = None) -> Scope:
        inner, rank = inner or Scope(outer), len(self._edges)
        self._edges += [(node.start_byte, rank, inner), (node.end_byte, -rank, outer)]
        return inner

    def _open_body(self, node: Node, outer: Scope) -> Scope:
        named = node.child_by_field_name("name") or node.child_by_field_name("declarator")
        name = re.split(r"[<(]", text_of(named))[0].strip(" *&\n")
        if node.type == "namespace_definition":  # it may be opened again, or have no name
            inner = outer
            for word in re.findall(r"\w+", name):
                if not inner.definitions.get(word):
                    inner.definitions[word].append(Definition(None, Scope(inner), None, 0))
                inner = inner.definitions[word][0].scope
            return self._open(node, outer, inner)
        body = self._open(node, outer)
        if node.type == "function_definition":
            self._enter_function(named, body)
        for clause in node.named_children:
            if clause.type == "base_class_clause":
                body.bases += [base for base in operands(clause) if base.type != "access_specifier"]
        if named and named.type == "template_type":
            outer.pattern = operands(named.child_by_field_name("arguments"))
        self._define(name, None, outer, node, body)
        return body

    def _enter_function(self, declarator: Node | None, body: Scope) -> None:
        """Let a function's parameters, and the members of its class, hide the names outside."""
        part = declarator.child_by_field_name if declarator else lambda name: None
        _hide_parameters(declarator, body)
        if (name := part("declarator")) and (owner := name.child_by_field_name("scope")):
            body.bases += [] if owner.children else [owner]

    def _define_constants(self, node: Node, scope: Scope) -> None:
        if not _is_constant(node):
            if scope.parent:  # at the top, a report's sentences parse as declarations too
                for declarator in node.children_by_field_name("declarator"):
                    _hide_variable(declarator, scope)
                self._mark_understood(node)
            return
        for each in (node, *node.children_by_field_name("declarator")):
            part = each.child_by_field_name
            if value := part("value") or part("default_value"):
                name = part("declarator")
                if name and name.type == "template_function":  # a specialised variable template
                    scope.pattern = operands(name.child_by_field_name("arguments"))
                    name = name.child_by_field_name("name")
                self._define(text_of(name), value, scope, node)

    def _define(
        self, name: str, value: Node | None, scope: Scope, node: Node, body: Scope | None = None
    ) -> None:
        home, template = scope, None
        if scope.parent and node.parent and node.parent.type == "template_declaration":
            home, template, scope.name = scope.parent, scope, name
        position = self._offset + node.start_byte
        self.homes[name].add(home)
        home.definitions[name].append(Definition(value, body or scope, template, position))
        if value:
            self._mark_understood(node)

    def _mark_understood(self, node: Node) -> None:
        start, end = self._offset + node.start_byte, self._offset + node.end_byte
        self._understood[start:end] = b"\1" * (end - start)


def _is_constant(declaration: Node) -> bool:
    """Whether a template argument may use what it declares."""
    words = {text_of(each) for each in declaration.children if each.type in _SPECIFIERS}
    if "constexpr" in words:
        return True
    is_per_object = declaration.type == "field_declaration" and "static" not in words
    is_real = text_of(declaration.child_by_field_name("type")) in ("float", "double")
    return "const" in words and not (is_per_object or is_real)


def _hide_parameters(declarator: Node | None, body: Scope) -> None:
    for parameter in operands(declarator and declarator.child_by_field_name("parameters")):
        _hide_variable(parameter.child_by_field_name("declarator"), body)


def _hide_variable(declarator: Node | None, scope: Scope) -> None:
    """Let a name whose value is known only at run time hide a constant further out."""
    while declarator and declarator.type in ("init_declarator", "reference_declarator"):
        declarator = next(iter(declarator.named_children), None)
    if declarator and declarator.type in ("identifier", "field_identifier"):
        scope.definitions[text_of(declarator)].append(Definition(None, Scope(), None, 0))


def _parameter(node: Node) -> tuple[str, Node | None]:
    """Return a template parameter's name, which ends in `...` for a pack, and its default."""
    if node.type == "template_template_parameter_declaration":
        node = node.named_children[-1]
    default = node.child_by_field_name("default_type") or node.child_by_field_name("default_value")
    words = re.findall(r"\w+", text_of(node).partition("=")[0]) or [""]
    return words[-1] + "..." * node.type.startswith("variadic"), default
