"""Chat templates, run as transformers runs them but by minijinja: no file access, and finite fuel."""

import json
import re
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jinja2
import minijinja
from jinja2 import nodes

# Far above what any model's template spends on a million-token chat, and well under a second's work.
FUEL = 20_000_000
# transformers marks the assistant's text with this block, for training masks. It renders as its body.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class TemplateError(ValueError):
    """The template cannot be compiled, or failed on this conversation."""


class ChatTemplate:
    def __init__(self, source: str, clock: Callable[[], float] = time.time) -> None:
        source = _GENERATION.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", source)
        self.knows_developer = "'developer'" in source or '"developer"' in source
        self._environment = minijinja.Environment(
            filters={"tojson": _tojson},
            tests={"iterable": _is_iterable, "sequence": _is_iterable},
            globals={
                "raise_exception": _raise_exception,
                "strftime_now": lambda pattern: time.strftime(pattern, time.localtime(clock())),
            },
            debug=False,  # its error messages would quote the conversation
            fuel=FUEL,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        try:
            self._environment.add_template("chat", source)
            tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        except (minijinja.TemplateError, jinja2.TemplateError, RecursionError) as error:
            raise TemplateError(f"the chat template does not compile: {error}") from None
        self.wants_parts = _loops_over_content(tree)

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._environment.render_template("chat", **variables)
        except minijinja.TemplateError as error:
            raise TemplateError(f"the chat template failed at line {error.line}: {error.kind}") from None
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
            raise TemplateError(f"the chat template raised {type(error).__name__}") from None


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Iterable[str] | None = None,
    sort_keys: bool = False,
) -> str:
    pair: Any = tuple(separators) if separators else None
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=pair, sort_keys=sort_keys)


def _is_iterable(value: Any) -> bool:
    """minijinja calls none iterable and a string no sequence; Jinja says the opposite."""
    return isinstance(value, Iterable)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _loops_over_content(tree: nodes.Template) -> bool:
    """vLLM hands content over as parts when the template loops over it, and as one string otherwise."""
    lists = {"messages"}
    assignments = list(tree.find_all(nodes.Assign))
    for _ in assignments:  # names for the message list can be derived from one another
        lists |= {_name(a.target) for a in assignments if _name(_bare(a.node)) in lists} - {""}
    loops = list(tree.find_all(nodes.For))
    messages = {_name(loop.target) for loop in loops if _name(_bare(loop.iter)) in lists} - {""}

    def is_content(node: nodes.Node) -> bool:
        match _bare(node):
            case nodes.Getattr(node=owner, attr="content"):
                return _name(owner) in messages
            case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
                return _name(owner) in messages
        return False

    content_names: dict[int, set[str]] = {}  # loop -> the names that mean a message's content there
    for macro in tree.find_all(nodes.Macro):
        names: set[str] = set()
        for call in tree.find_all(nodes.Call):
            if _name(call.node) == macro.name:
                names |= {p.name for p, arg in zip(macro.args, call.args, strict=False) if is_content(arg)}
                names |= {keyword.key for keyword in call.kwargs if is_content(keyword.value)}
        content_names |= {id(loop): names for loop in macro.find_all(nodes.For)}
    return any(
        is_content(loop.iter) or _name(loop.iter) in content_names.get(id(loop), {"content"})
        for loop in loops
    )


def _bare(node: nodes.Node | None) -> nodes.Node | None:
    """The value under any filters, tests and slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _name(node: nodes.Node | None) -> str:
    return node.name if isinstance(node, nodes.Name) else ""
