"""Turns a bare Python on a host into the supervisor, by one line on its standard input."""

import functools
from importlib import resources

ARGUMENTS = ("-I", "-S", "-c", "exec(input())", "mxtune-supervisor")  # the last names it in ps

_MODULES = ("wire", "processes", "machine", "masking", "scratch", "serve")  # each after those that it imports
_LOADER = """
import sys, types
if sys.version_info < (3, 9):
    sys.exit("%s is Python %d.%d, and 3.9 or later is needed" % (sys.executable, *sys.version_info[:2]))
sys.modules["supervisor"] = types.ModuleType("supervisor")
for name, source in sources:
    module = sys.modules["supervisor." + name] = types.ModuleType("supervisor." + name)
    module.__package__ = "supervisor"
    setattr(sys.modules["supervisor"], name, module)
    exec(compile(source, "<mxtune %s>" % name, "exec"), vars(module))
module.main(*arguments)
"""


@functools.cache
def _sources() -> str:
    folder = resources.files("mxtune.launchers.supervisor")
    return ascii([(name, (folder / f"{name}.py").read_text("utf-8")) for name in _MODULES])


def first_line(owner: str, silence: float, local: bool) -> bytes:
    """Nothing may follow it until the supervisor has said hello, since ``input`` reads ahead."""
    return f"sources = {_sources()}; arguments = {(owner, silence, local)!a}; exec({_LOADER!a})\n".encode()
