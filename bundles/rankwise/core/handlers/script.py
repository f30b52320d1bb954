"""Which parts of a plain script are a run's code."""

import ast
import traceback


def definitions(script: ast.Module) -> list[ast.AST]:
    """What a script defines, with the constants that this names. The rest sets the run up, as a config does."""
    running = {frame.name for frame in traceback.extract_stack()}
    kept = [n for n in ast.walk(script) if isinstance(n, ast.ClassDef | ast.FunctionDef) and n.name not in running]
    assignments = [n for n in script.body if isinstance(n, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    named, constants = set().union(*map(_named, kept)), list[ast.AST]()
    for assignment in reversed(assignments):  # a constant is made of earlier ones
        if named & _assigned(assignment):
            constants.insert(0, assignment)
            named |= _named(assignment)
    return [*kept, *constants]


def _assigned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _named(node: ast.AST) -> set[str]:
    """Without the arguments and variables of functions, which may be called as the script's own are."""
    names = {node.id} if isinstance(node, ast.Name) else set().union(*map(_named, ast.iter_child_nodes(node)))
    if not isinstance(node, ast.FunctionDef):
        return names
    own = _assigned(node) | {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
    return names - own | _named(node.args)
