"""Has a client send runs in bundles, however few its workers are."""

import types

from opmesh_runtime.engine import fan_out


def use_a_chain(set_attribute=setattr):
    """Each worker is the only child of the one before, so the tree is as deep as it can be."""
    chain = types.SimpleNamespace(branches=lambda tree: [tree[1:]] if len(tree) > 1 else [])
    set_attribute(fan_out, "topology", chain)
    set_attribute(fan_out, "FEWEST", 2)
