"""What a file starts and mxtune does not read, and which may so change the flags unseen."""

import os
import re

from mxtune.findings import Finding
from mxtune.flags.parse import HOLE
from mxtune.flags.table import VARIABLE
from mxtune.scripts.follow import Outcome
from mxtune.scripts.reading import Files
from mxtune.scripts.shell.launchers import is_python, is_shell
from mxtune.scripts.text import Text

_SCRIPT = re.compile(r"[^=\s]*\.(sh|bash|zsh|sbatch|slurm)")
_RUNS_A_FILE = ("srun", "sbatch", "mpirun", "mpiexec", "nohup", "timeout", "time", "exec", "numactl", "taskset")


def unread_programs(outcome: Outcome) -> list[str]:
    """The name of each script, module or program that is started with the flags."""
    return list(dict.fromkeys(_shown(_script(argv) or _python_file(argv) or argv[0]) for argv in outcome.given_flags))


def unread_notes(outcome: Outcome) -> list[Finding]:
    """For each script that is started with the flags, and each Python file that is at hand and names the variable.

    Every job ends in some Python program, so one that gives no such ground for doubt is only listed.
    """
    doubts = {}
    for argv in outcome.given_flags:
        if script := _script(argv):
            doubts[_shown(script), argv[0].at()] = f"may replace {VARIABLE}"
        elif (program := _python_file(argv)) and _names_the_variable(outcome.files, program):
            doubts[_shown(program), argv[0].at()] = f"names {VARIABLE}, so it may replace it"
    return [
        Finding.note(
            "unresolved",
            outcome.files.where(origin),
            f"this starts {name}, which was not read and {doubt}; check it too with `mxtune diagnose flags`,"
            " or the job's log with `mxtune diagnose log`",
        )
        for (name, origin), doubt in doubts.items()
    ]


def _shown(word: Text) -> str:
    return word.chars.replace(HOLE, "...") if word.chars.strip(HOLE) else "a program that is named at run time"


def _runs_python(argv: list[Text]) -> bool:
    """The interpreter may be in a variable, as in ``$PYTHON train.py``."""
    named = argv[:1] if argv[0].known else argv[:2]
    return any(is_python(os.path.basename(word.chars)) for word in named)


def _script(argv: list[Text]) -> Text | None:
    """The word that names a shell script, or a file or an unknown command that may be one."""
    program = os.path.basename(argv[0].chars)
    operands = [word for word in argv[1:] if not re.fullmatch(r"[-+].*|pipefail|errexit", word.chars)]
    if _runs_python(argv):
        return None
    if is_shell(program):
        return operands[0] if operands else argv[0]
    if named := [word for word in (argv[0], *operands) if _SCRIPT.fullmatch(word.chars)]:
        return named[0]
    commands = operands if program in _RUNS_A_FILE else argv[:1]
    return next((word for word in commands if "/" in word.chars or not word.known), None)


def _python_file(argv: list[Text]) -> Text | None:
    """The file or module that a Python command runs."""
    if not _runs_python(argv):
        return None
    for before, word in zip([Text(), *argv], argv, strict=False):
        if before.chars == "-m" or word.chars.endswith(".py"):
            return word
    return None


def _names_the_variable(files: Files, program: Text) -> bool:
    is_module = not program.chars.endswith(".py")
    name = Text.made(program.chars.replace(".", "/") + ".py", program.at()) if is_module else program
    text = files.include(name)
    return text is not None and VARIABLE in text.chars
