"""opmesh's own code also runs in bodies, where the default device may be an accelerator."""

import ast
from pathlib import Path

from opmesh_runtime.compat.dispatch import factory_functions

ROOT = Path(__file__).parents[2]


def test_the_source_names_the_device_of_each_tensor_that_it_makes():
    factories = {f"torch.{factory.__name__}" for factory in factory_functions()}
    unplaced = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for folder in ("client", "runtime", "services")
        for path in (ROOT / folder).rglob("*.py")
        if "torch." in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in factories
        if "device" not in {keyword.arg for keyword in node.keywords}
    ]
    assert not unplaced, 'Pass device="cpu", or use opmesh_runtime.tensors.raw.to_tensor.'
