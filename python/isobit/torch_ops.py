"""isobit's operations as PyTorch's custom ones, in torch.ops.isobit. Importing this registers them.

A call does so by itself when it is traced. Eager calls never come this way.
"""

from typing import Any

import torch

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
