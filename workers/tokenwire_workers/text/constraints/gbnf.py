"""A caller's grammar as Lark, in linear time.

llguidance's `any_to_lark` is quadratic in a run of blank lines, with the GIL held, and in a chain
of rules. So this calls the converter's own steps, in an order that avoids both.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, RuleNode, RuleRefNode, resolve

_LARK = re.compile(r"(?m)^[^\S\n]*(%llguidance\b|start\s*:)")


def is_lark(grammar: str) -> bool:
    return _LARK.search(grammar) is not None


def gbnf_to_lark(grammar: str) -> str:
    rules = GrammarParser().parse(grammar)
    sorter = TopologicalSorter({name: set(_references(rule)) for name, rule in rules.items()})
    with suppress(CycleError):  # it still gives all that reach no cycle
        sorter.prepare()
    leaves_first: dict[str, RuleNode] = {}
    while ready := sorter.get_ready():
        leaves_first |= {name: rules[name] for name in ready if name in rules}
        sorter.done(*ready)
    resolve(leaves_first | rules)  # which passes over them until no more prove to be terminals
    return "\n".join(["%llguidance {}", *map(str, rules.values()), ""])


def _references(node: ASTNode) -> Iterator[str]:
    if isinstance(node, RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)
