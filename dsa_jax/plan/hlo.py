"""What the text of a program compiled for a TPU shows."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

TYPES = {"bfloat16": "bf16", "float32": "f32", "uint8": "u8", "uint16": "u16", "float8_e4m3fn": "f8e4m3fn"}
IN_PLACE = "parameter", "bitcast", "get-tuple-element", "dynamic-update-slice"


def kernel_calls(text: str) -> Counter[str]:
    return Counter(re.findall(r'%([a-z_]+)\S* = .*custom_call_target="tpu_custom_call"', text))


def copies(text: str, arrays: Iterable[Any]) -> list[str]:
    """The instructions that make another array in HBM with the type and size of one of `arrays`."""
    wanted = {(TYPES[array.dtype.name], array.size) for array in arrays}
    text = re.sub(r"\n%fused_computation.*?\n}", "", text, flags=re.DOTALL)
    found = []
    for line, name, dtype, shape, layout, op in re.findall(r"(%(\S+) = (\w+)\[([\d,]+)\](\S*) ([\w-]+)\(.*)", text):
        in_place = op in IN_PLACE or (op == "fusion" and '/scatter"' in line)
        staged = "S(1)" in layout or op == "copy-done"  # XLA moves small arrays to VMEM and back as they are.
        if (dtype, math.prod(map(int, shape.split(",")))) in wanted and not (in_place or staged):
            found.append(f"{name} = {dtype}[{shape}]{layout} {op}")
    return found
