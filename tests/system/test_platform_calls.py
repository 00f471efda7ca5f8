"""Only `ulna.system` asks which operating system this is, or uses what some of them lack."""

import ast
import re
from pathlib import Path

import pytest

import ulna

PACKAGE = Path(ulna.__file__).parent
MODULES = {"fcntl", "grp", "msvcrt", "posix", "pwd", "resource", "termios", "winreg"}
EXPRESSIONS = re.compile(
    r"sys\.(platform|getwindowsversion)|platform\.(system|machine|uname)|SYSTEM\.name [!=]=.*"
    r"|os\.(name|uname|fork|register_at_fork|exec\w+|get[eu]+id|sched_\w+|sysconf|memfd_create"
    r"|nice|killpg|p(read|write)v?)|hasattr\((os|signal|mmap), .*"
    r"|ctypes\.(CDLL\(None.*|[wW]in\w+)|mmap\.(MAP|MADV|PROT)_\w+|signal\.SIG(?!INT|TERM)[A-Z]+"
    r"|f?'/(proc|sys|dev)/.*"
)
# These run only if `SYSTEM.has_posix_files`.
ALLOWED = {
    "memory/spill.py": {"os.pwrite", "mmap.PROT_READ", "mmap.MADV_DONTNEED"},
    "runtime/caching/snapshots.py": {"os.pread", "os.preadv"},
    "runtime/caching/weights.py": {"os.preadv"},
}
_MENTIONED = re.compile("|".join([*MODULES, EXPRESSIONS.pattern.replace("'", "[\"']")]))


def platform_calls(source):
    found = set()
    # Parsing every file would take several seconds.
    for node in ast.walk(ast.parse(source)) if _MENTIONED.search(source) else ():
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names} & MODULES
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module} & MODULES
        elif isinstance(node, ast.Attribute | ast.Call | ast.Compare | ast.Constant):
            found |= {text for text in [ast.unparse(node)] if EXPRESSIONS.fullmatch(text)}
    return found


def test_the_rest_of_ulna_makes_no_platform_calls():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    found = {
        name: calls
        for name, path in files.items()
        if not name.startswith("system/")
        if (calls := platform_calls(path.read_text(encoding="utf-8")) - ALLOWED.get(name, set()))
    }
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "x = sys.platform == 'linux'",
        "def f():\n    import fcntl",
        "from resource import getrlimit",
        "open(f'/proc/{n}/stat')",
        "hasattr(os, 'getuid')",
        "ctypes.CDLL(None).prctl",
        "signal.SIGPIPE",
    ],
)
def test_a_platform_call_is_found(source):
    assert platform_calls(source)
