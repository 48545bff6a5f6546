"""Find out whether an engine holds code for the CPU: a plugin library, or a runtime of its own.

TensorRT loads an embedded plugin library as it deserializes, whatever `engine_host_code_allowed` says.
"""

import re

# The start of an ELF shared object for x86-64 or AArch64. An engine's GPU code has another machine number.
_SHARED_LIBRARY = re.compile(rb"\x7fELF.{12}\x03\x00[\x3e\xb7]\x00", re.DOTALL)


def has_host_code(plan: bytes) -> bool:
    return _SHARED_LIBRARY.search(plan) is not None
