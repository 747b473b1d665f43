"""Parses C++ with tree-sitter, and lists what each scope defines and instantiates."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

LONGEST_STATEMENT = 200_000  # bytes

_PARSER = Parser(Language(tree_sitter_cpp.language()))
# What the grammar misreads: casts among template arguments, CUDA's extensions, and Markdown.
_NOISE = re.compile(
    rb"\b(static_cast<[\w: ]{1,40}>|int|size_t)(?=\()|<<<[^;<]{0,300}>>>|`+(c\w*\+*$)?"
    rb"|\b(__(global|device|host|forceinline)__|CUT(LASS|E)_(HOST_)?DEVICE)\b|(?<=[a-z])'(?=[a-z])",
    re.MULTILINE,
)
_DEFINITION = rb"\b(using\s+(?P<alias>\w+)\s*=|typedef\b|constexpr\b|const\s+int\b|int\s+const\b)"
_BODIES = ("struct_specifier", "class_specifier", "namespace_definition", "function_definition")


@dataclass(eq=False)
class Scope:
    """A namespace, class, block or template header.

    Attributes:
        parameters: A template's or a macro's parameters, each with its default.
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


class Use(NamedTuple):
    """A name with template arguments. `node` is None if those cannot be parsed."""

    name: str
    node: Node | None
    scope: Scope
    position: int


def text_of(node: Node | None) -> str:
    return ((node and node.text) or b"").decode(errors="replace")


def operands(node: Node | None) -> list[Node]:
    """Return a node's children, without punctuation, comments and `const`."""
    children = node.named_children if node else []
    return [child for child in children if child.type not in ("comment", "type_qualifier")]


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
    for mark in re.compile(rb"[<>;]|//.*|\([^();]*\)").finditer(
        text, start, start + LONGEST_STATEMENT
    ):
        depth += (mark[0] == b"<") - (mark[0] == b">")
        if mark[0] == b";" or (mark[0] == b">" and not depth):
            return mark.end() if not depth else None
    return None


class Source:
    """The scopes of a text, which may be a whole file, or fragments with sentences between them.

    Args:
        templates: A pattern for the names whose uses must be found even amid syntax errors.
    """

    def __init__(self, text: bytes, templates: str) -> None:
        self.root = Scope()
        self.uses: list[Use] = []
        self.homes: dict[str, set[Scope]] = defaultdict(set)  # the scopes that define a name
        self.spans: list[tuple[int, int, Scope]] = []
        self._text = _NOISE.sub(lambda noise: b" " * len(noise[0]), text)
        self._understood = bytearray(len(text))
        self._brackets: set[int] = set()  # a qualified name and its last part share one `<`
        self._offset = 0
        self._walk(_PARSER.parse(self._text).root_node, self.root)
        self._recover(templates)

    def _recover(self, templates: str) -> None:
        """Parse again, each by itself, the statements that a syntax error nearby has swallowed."""
        name = rb"(?<![\w:])(?:\w{1,40}::){0,6}(?P<name>%s)\s*<" % templates.encode()
        for head in re.finditer(_DEFINITION + b"|" + name, self._text):
            self._offset = start = head.start()
            if self._understood[start]:
                continue
            around = (scope for begin, end, scope in reversed(self.spans) if begin <= start < end)
            scope = next(around, self.root)
            if head["name"]:
                end = closing_bracket(self._text, start)
                node = parse_argument(self._text[start:end]) if end else None
                self.uses.append(Use(head["name"].decode(), node, scope, start))
                continue
            statement = self._text[start : start + 8000].partition(b";")[0].replace(b"\\\n", b" \n")
            for piece in (statement, statement.partition(b"\n")[0]):
                if not (root := _PARSER.parse(piece + b"\n;").root_node).has_error:
                    self._walk(root, scope)
                    break
            else:
                if head["alias"]:  # so that another definition of the name does not stand alone
                    self._define(head["alias"].decode(), root, scope, root)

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
            case "comment" | "string_literal" if not node.has_error:
                self._mark(node)
            case "preproc_if" if text_of(part("condition")) in ("0", "1"):
                other = [child for child in children if child == part("alternative")]
                if text_of(part("condition")) == "1":
                    self._mark(*other)
                    return [child for child in children if child not in other], scope
                self._mark(*(child for child in children if child not in other))
                return other, scope
            case "preproc_def":
                value = parse_argument(text_of(part("value")).replace("\\\n", " ").encode())
                self._define(text_of(part("name")), value or node, self.root, node)
            case "preproc_function_def":
                macro = self._open(node, scope)
                macro.parameters = dict.fromkeys(map(text_of, operands(part("parameters"))))
            case "template_declaration":
                scope = self._open(node, scope)
                scope.parameters = dict(map(_parameter, operands(part("parameters"))))
            case "compound_statement" | "lambda_expression" | "else_clause":
                scope = self._open(node, scope)
                around = node.parent
                if (
                    around
                    and around.type == "if_statement"
                    and around.children[1].type == "constexpr"
                ):
                    tests = operands(around.child_by_field_name("condition"))
                    scope.condition = (tests[-1], node.type != "else_clause") if tests else None
            case kind if kind in _BODIES and part("body"):
                scope = self._open_body(node, scope)
                children = [child for child in children if child != part("name")]
            case _ if node.has_error:
                pass
            case "using_declaration" if children:
                if any(child.type == "namespace" for child in node.children):
                    scope.bases.append(children[-1])
                else:
                    self._define(text_of(children[-1]).split("::")[-1], children[-1], scope, node)
            case "alias_declaration" | "namespace_alias_definition" | "enumerator":
                self._define(text_of(part("name")), operands(node)[-1], scope, node)
                self._mark(node)
            case "type_definition":
                self._define(text_of(part("declarator")), part("type"), scope, node)
                self._mark(node)
            case "declaration" | "field_declaration":
                self._define_constants(node, scope)
            case "qualified_identifier" | "template_type" | "template_function":
                self._use(node, scope)
        return children, scope

    def _use(self, node: Node, scope: Scope) -> None:
        start, end = self._offset + node.start_byte, self._offset + node.end_byte
        found = re.match(rb"[\w:\s]*?(\w+)\s*<", self._text[start : min(end, start + 300)])
        # Near a syntax error, the grammar may take an inner `<` for a comparison and stop early.
        is_cut = found and (closing_bracket(self._text, start) or 0) > end
        if found and not is_cut and start + found.end() not in self._brackets:
            self._brackets.add(start + found.end())
            self.uses.append(Use(found[1].decode(), node, scope, start))
            self._mark(node)

    def _open(self, node: Node, parent: Scope, scope: Scope | None = None) -> Scope:
        scope = scope or Scope(parent)
        self.spans.append((self._offset + node.start_byte, self._offset + node.end_byte, scope))
        return scope

    def _open_body(self, node: Node, outer: Scope) -> Scope:
        named = node.child_by_field_name("name") or node.child_by_field_name("declarator")
        name = re.split(r"[<(]", text_of(named))[0].strip(" *&\n")
        if node.type == "namespace_definition":  # it may be opened again, or have no name
            for word in re.findall(r"\w+", name):
                if not outer.definitions.get(word):
                    outer.definitions[word].append(Definition(None, Scope(outer), None, 0))
                outer = outer.definitions[word][0].scope
            return self._open(node, outer, outer)
        body = self._open(node, outer)
        for clause in node.named_children:
            if clause.type == "base_class_clause":
                body.bases += [base for base in operands(clause) if base.type != "access_specifier"]
        if named and named.type == "template_type":
            outer.pattern = operands(named.child_by_field_name("arguments"))
        self._define(name, None, outer, node, body)
        return body

    def _define_constants(self, node: Node, scope: Scope) -> None:
        words = {text_of(child) for child in node.children if child.type == "type_qualifier"}
        if not words & {"const", "constexpr"} and scope is not self.root:
            return
        for each in (node, *node.children_by_field_name("declarator")):
            part = each.child_by_field_name
            if value := part("value") or part("default_value"):
                self._define(text_of(part("declarator")), value, scope, node)
        self._mark(node)

    def _define(
        self, name: str, value: Node | None, scope: Scope, node: Node, body: Scope | None = None
    ) -> None:
        home, template = scope, None
        if scope.parent and node.parent and node.parent.type == "template_declaration":
            home, template, scope.name = scope.parent, scope, name
        position = self._offset + node.start_byte
        self.homes[name].add(home)
        home.definitions[name].append(Definition(value, body or scope, template, position))

    def _mark(self, *nodes: Node) -> None:
        for node in nodes:
            start, size = self._offset + node.start_byte, node.end_byte - node.start_byte
            self._understood[start : start + size] = b"\1" * size


def _parameter(node: Node) -> tuple[str, Node | None]:
    """Return a template parameter's name, which ends in `...` for a pack, and its default."""
    if node.type == "template_template_parameter_declaration":
        node = node.named_children[-1]
    default = node.child_by_field_name("default_type") or node.child_by_field_name("default_value")
    words = re.findall(r"\w+", text_of(node).partition("=")[0]) or [""]
    return words[-1] + "..." * node.type.startswith("variadic"), default
