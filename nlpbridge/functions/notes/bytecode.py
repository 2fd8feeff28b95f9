"""The names that a function's code can look up, read from its bytecode.

lambda x: np.linalg.norm(plant.mass * x)      chains np.linalg.norm and plant.mass; attributes linalg, norm and mass
"""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_ON_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_ON_ATTRIBUTES = (*_READS_ATTRIBUTE, "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")


class Names(NamedTuple):
    chains: frozenset[tuple[str, ...]]  # a global, and the attributes that are at once taken of it
    attributes: frozenset[str]
    imports: frozenset[str]
    obstacle: str  # in words, a statement that looks up more than these


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Those of the code, and of the lambdas, comprehensions and functions that it defines."""
    chains: list[list[str]] = []
    attributes, imports, obstacle, is_in_chain = set(), set(), "", False
    instructions = [found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        if operation in _ON_GLOBALS:
            chains.append([name])
        elif operation in _ON_ATTRIBUTES:
            attributes.add(name)
            if is_in_chain and operation in _READS_ATTRIBUTE:
                chains[-1].append(name)
        elif operation == "IMPORT_NAME":
            imports.add(name)
            if instructions[at - 2].argval != 0:  # the number of leading dots
                obstacle = "a relative import"
        elif operation == "MATCH_CLASS":
            obstacle = "a class pattern"
        elif instruction.opcode in dis.hasname:
            chains.append([name])
            obstacle = "a class statement"
        is_in_chain = operation == "LOAD_GLOBAL" or (is_in_chain and operation in _READS_ATTRIBUTE)
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return Names(
        frozenset(map(tuple, chains)).union(*(names.chains for names in inner)),
        frozenset(attributes).union(*(names.attributes for names in inner)),
        frozenset(imports).union(*(names.imports for names in inner)),
        max([obstacle, *(names.obstacle for names in inner)]),
    )
