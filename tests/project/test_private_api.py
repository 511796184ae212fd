"""Only `compat/` names the private API of PyTorch, gRPC and other libraries."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARIES = ("torch", "torch_xla", "torchmetrics", "grpc", "cloudpickle")
# The standard library's. Most of these are documented.
STANDARD = {
    *("_asdict", "_field_defaults", "_fields", "_make", "_replace"),
    *("_SubParsersAction", "_current_frames", "_exit", "_getframe"),
}
# PyTorch's names that an opmesh class might define too. They are its own only on `self`, or as
# a method that the same file defines.
AMBIGUOUS = {
    *("_backward_hooks", "_base", "_buffers", "_cdata", "_grad", "_indices", "_modules"),
    *("_orig_mod", "_parameters", "_schema", "_values", "_version"),
}
# Strings that are not from those libraries, but from Python, Prometheus, Transformers or opmesh.
NOT_NAMES = {"_abc_", "_created", "_encodings", "_pickled_exception", "_python_class"}
PRIVATE = re.compile(r"_[A-Za-z]\w*")
PRIVATE_PATH = re.compile(rf"({'|'.join(LIBRARIES)})(\.\w+)*\._(?!_)[\w.]*")


def own_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def private_uses(tree, own):
    """The line and the text of each."""
    methods, not_names = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name):
                methods.add(name)
            case ast.JoinedStr([_, *later_parts]):
                not_names.update(later_parts)
            case ast.Assign([ast.Name("__slots__")], slots):
                not_names.update(ast.walk(slots))

    def is_foreign(name):
        ours = name in own or name.startswith("_opmesh") or name in STANDARD
        return PRIVATE.fullmatch(name) and (name in AMBIGUOUS - methods or not ours)

    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                found = [a.name for a in aliases if PRIVATE_PATH.match(a.name)]
            case ast.ImportFrom(module, aliases):
                found = filter(PRIVATE_PATH.match, (f"{module}.{a.name}" for a in aliases))
            case ast.Attribute(ast.Name("self"), name) if name in own:
                found = []
            case ast.Attribute(_, name) if name.startswith("_"):
                text = ast.unparse(node)
                found = [text] if is_foreign(name) or PRIVATE_PATH.fullmatch(text) else []
            case ast.Constant(str(text)) if text not in NOT_NAMES and node not in not_names:
                named = len(text) > 4 and not text.isupper() and is_foreign(text)
                found = [text] if named or PRIVATE_PATH.fullmatch(text) else []
            case _:
                found = []
        yield from ((node.lineno, text) for text in found)


def test_only_compat_names_private_api():
    trees = {
        path.relative_to(ROOT): ast.parse(path.read_text())
        for folder in ("client", "runtime", "services")
        for path in (ROOT / folder).rglob("*.py")
        if path.parent.name != "compat"
    }
    own = {name for tree in trees.values() for name in own_names(tree)}
    uses = [
        f"{path}:{line}: {text}"
        for path, tree in trees.items()
        for line, text in private_uses(tree, own)
    ]
    assert not uses, "Move these to runtime/opmesh_runtime/compat:\n" + "\n".join(sorted(uses))


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from grpc import _channel", True),
        ("torch._ours", True),
        ("tensor._version", True),
        ("self.tensor._version", True),
        ("optimizer._opt_called", True),
        ("getattr(node, '_saved_self')", True),
        ("'torch._dynamo' in sys.modules", True),
        ("self._version", False),
        ("other._ours", False),
        ("torch.__version__", False),
        ("row._replace(a=1)", False),
    ],
)
def test_what_counts_as_private(source, is_private):
    assert any(private_uses(ast.parse(source), {"_ours", "_version"})) == is_private
