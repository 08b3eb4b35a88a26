"""A sandbox's scratch folder on the host, for where bubblewrap gives it none in memory."""

import contextlib
import os
from collections.abc import Iterable

MAX_SCRATCH_BYTES = 256 << 20
PREFIX = f"vpo-scratch-{os.urandom(6).hex()}-"  # A worker shares it with its guardian, which removes what is left.
_ENTRY_BYTES = 16 << 10  # the least that an entry counts for, which bounds their number too


def is_overfull(folder: str, processes: Iterable[int]) -> bool:
    """Counts the deleted files that the processes hold open too. A folder that cannot be listed could hide any size."""
    room, folders = MAX_SCRATCH_BYTES, [folder]
    for pid in processes:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as files:
            room -= sum(x.stat().st_size for x in files if os.readlink(x).startswith(folder) and not x.stat().st_nlink)
    while folders and room >= 0:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        room -= max(entry.stat(follow_symlinks=False).st_blocks * 512, _ENTRY_BYTES)
                    folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return True
    return room < 0


def remove(folder: str) -> None:
    """`shutil.rmtree` fails on folders that are nested deeply, or that their owner may not list."""
    try:
        os.rmdir(folder)
    except FileNotFoundError:
        return
    except OSError:
        os.spawnv(os.P_WAIT, "/bin/sh", ["sh", "-c", 'chmod -Rf u+rwx "$0"; rm -rf "$0"', folder])
