"""Runs the user's code as Python would, but with its loops watched. No file is changed."""

import ast
import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from types import CodeType, ModuleType
from typing import Any

from . import loops, sites
from .patches import Function, around

_LOOPS = "__gpu_headroom_loops__"


def run(arguments: list[str]) -> None:
    """`arguments` are those after `python` and its options."""
    setattr(builtins, _LOOPS, loops)
    around(importlib.machinery.SourceFileLoader, "get_code")(_get_code)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        spec = importlib.util.find_spec(arguments[1])
        if spec and spec.origin:
            sites.scripts.add(spec.origin)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    path = os.path.abspath(arguments[0])
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    sites.scripts.add(path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path
    exec(_compile(path), vars(main))


def _get_code(get_code: Function, loader: Any, name: str) -> Any:
    return _compile(loader.path) if sites.is_users(loader.path) else get_code(loader, name)


def _compile(path: str) -> CodeType:
    with open(path, "rb") as file:
        tree = _Watcher().visit(ast.parse(file.read(), path))
    code: CodeType = compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
    return code


class _Watcher(ast.NodeTransformer):
    def __init__(self) -> None:
        self._open_loops = 0

    def visit_For(self, node: ast.For) -> ast.AST:
        self._visit_body(node)
        if not _yields(node):
            node.iter = _call("over", node.iter, at=node)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self._visit_body(node)
        if _yields(node) or node.orelse:
            return node
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        turn = ast.Name("__gpu_headroom_turn__", ast.Store())
        body = [ast.copy_location(leave, node), *node.body]
        return ast.copy_location(ast.For(turn, _call("forever", at=node), body, []), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        self.generic_visit(node)
        first = node.generators[0]
        if not first.is_async:
            first.iter = _call("over", first.iter, at=node)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        if self._open_loops:
            node.test = _Periods().visit(node.test)
        return node

    def _visit_body(self, loop: ast.AST) -> None:
        self._open_loops += 1
        self.generic_visit(loop)
        self._open_loops -= 1


class _Periods(ast.NodeTransformer):
    """Finds `step % n == k` and `not step % n`."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_periodic = _is_remainder(node.left) and isinstance(node.ops[0], ast.Eq)
        return _call("periodic.test", node, at=node) if is_periodic else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        is_periodic = isinstance(node.op, ast.Not) and _is_remainder(node.operand)
        return _call("periodic.test", node, at=node) if is_periodic else node


def _is_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _yields(loop: ast.AST) -> bool:
    """Whoever reads such a generator does not expect it to end early."""
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(loop))


def _call(path: str, *arguments: ast.expr, at: ast.AST) -> ast.expr:
    function: ast.expr = ast.Name(_LOOPS, ast.Load())
    for name in path.split("."):
        function = ast.Attribute(function, name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), at)
