"""Who can write to a file on Windows, by its access control list (ACL)."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .api import call, checked, error_of, handle_of, pointer

# LocalSystem, the administrators, and two names for the file's owner, who is checked too.
_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}
# Writing and appending data; changing the ACL or the owner; GENERIC_ALL and GENERIC_WRITE.
_WRITE_RIGHTS = 0x2 | 0x4 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# From <winnt.h> and <accctrl.h>. An entry that allows may be plain, or have a condition.
_ALLOWING_ENTRIES, _INHERIT_ONLY = (0, 9), 0x8
_FILE_OBJECT, _OWNER_AND_ACL = 1, 0x1 | 0x4
_PROCESS_TOKEN, _TOKEN_USER = -4, 1


def make_private_folder(folder: Path) -> None:
    """It inherits nothing from its parent, and its files inherit its ACL."""
    entries = "".join(f"(A;OICI;FA;;;{who})" for who in (_user(), "SY", "BA"))
    descriptor = ctypes.c_size_t()
    convert = "ConvertStringSecurityDescriptorToSecurityDescriptorW"
    checked(convert, f"D:P{entries}", 1, pointer(descriptor), 0, dll="advapi32")
    try:
        attributes = (ctypes.c_size_t * 3)(3 * ctypes.sizeof(descriptor), descriptor.value)
        checked("CreateDirectoryW", str(folder), attributes)
    finally:
        call("LocalFree", descriptor)


def is_private(file: Path | int) -> bool:
    owner, acl, descriptor = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t()
    query = _FILE_OBJECT, _OWNER_AND_ACL, pointer(owner), 0, pointer(acl), 0, pointer(descriptor)
    if isinstance(file, int):
        error = call("GetSecurityInfo", handle_of(file), *query, dll="advapi32")
    else:
        error = call("GetNamedSecurityInfoW", str(file), *query, dll="advapi32")
    if error:
        raise error_of(error)
    try:
        # Without an ACL, as on FAT, anyone may do anything.
        if not (owner.value and acl.value):
            return False
        return {_name(owner.value), *_writers(acl.value)} <= {_user(), *_TRUSTED}
    finally:
        call("LocalFree", descriptor)


def _writers(acl: int) -> Iterator[str]:
    (count,) = struct.unpack("<4xH2x", ctypes.string_at(acl, 8))
    entry = acl + 8
    for _ in range(count):
        kind, flags, size, rights = struct.unpack("<BBHI", ctypes.string_at(entry, 8))
        if kind in _ALLOWING_ENTRIES and rights & _WRITE_RIGHTS and not flags & _INHERIT_ONLY:
            yield _name(entry + 8)
        entry += size


def _name(sid: int) -> str:
    """The text of the security identifier at that address."""
    _, count, authority = struct.unpack("<BB6s", ctypes.string_at(sid, 8))
    parts = struct.unpack(f"<{count}I", ctypes.string_at(sid + 8, 4 * count))
    return "-".join(map(str, ("S-1", int.from_bytes(authority), *parts)))


@cache
def _user() -> str:
    answer, size = (ctypes.c_size_t * 32)(), ctypes.c_uint32()
    query = _PROCESS_TOKEN, _TOKEN_USER, answer, ctypes.sizeof(answer), pointer(size)
    checked("GetTokenInformation", *query, dll="advapi32")
    return _name(answer[0])
