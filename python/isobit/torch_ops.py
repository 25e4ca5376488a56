"""isobit's operations as PyTorch's custom ones, in torch.ops.isobit. Importing this registers them.

A call does so by itself when it is traced. Eager calls never come this way.
"""

from typing import Any

import torch
from torch.utils._pytree import GetAttrKey, register_pytree_node

from isobit._packed import Packed
from isobit._schemas import DEFINITIONS, Definition

NAMESPACE: Any = torch.ops.isobit


def _register(definition: Definition) -> None:
    name, parenthesis, rest = definition.schema.partition("(")
    arguments = torch._C.parse_schema(definition.schema).arguments
    mutated = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    torch.library.custom_op(
        f"isobit::{name}", definition.real, mutates_args=mutated, schema=parenthesis + rest
    ).register_fake(definition.fake)


for _definition in DEFINITIONS:
    _register(_definition)

# So that packed weights can be an input of what is exported.
register_pytree_node(
    Packed,
    lambda packed: ([packed.storage], packed._form),
    lambda tensors, form: Packed(next(iter(tensors)), form),
    serialized_type_name="isobit.Packed",
    flatten_with_keys_fn=lambda packed: ([(GetAttrKey("storage"), packed.storage)], packed._form),
)
