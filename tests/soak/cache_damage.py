"""What can happen to a cache's folder: damage to its files, and a disk that fills."""

import contextlib
import ctypes
import os
import shutil
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER, MS_PRIVATE_RECURSIVE = 0x20000, 0x10000000, 0x44000


def place_in(path, draws):
    """Often near the start, where the header and the first buckets are."""
    return draws.randrange(min(path.stat().st_size, draws.choice([400, 4000, 1 << 40])) or 1)


def flip_bits(path, draws):
    with path.open("r+b", buffering=0) as file:
        for _ in range(draws.choice([1, 1, 200])):
            place = place_in(path, draws)
            if byte := os.pread(file.fileno(), 1, place):
                os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << draws.randrange(8)]), place)


def cut_short(path, draws):
    os.truncate(path, place_in(path, draws))


def zero(path, draws):
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes(draws.choice([8, 4096, 200_000])), place_in(path, draws))


def swap(path, draws):
    """The names of two files, or their contents from some place on, which may spare the headers."""
    other = draws.choice(sorted(set(path.parent.iterdir()) - {path}) or [path])
    if draws.random() < 0.5:
        path.rename(aside := path.parent.with_name("aside"))
        other.rename(path)
        aside.rename(other)
        return
    place = place_in(path, draws)
    for target, data in ((path, other.read_bytes()), (other, path.read_bytes())):
        with target.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), data[place:], place)


def delete(path, draws):
    path.unlink()


def remove_folder(path, draws):
    shutil.rmtree(path.parent)


DAMAGES = (flip_bits, flip_bits, cut_short, zero, swap, delete, remove_folder)


def damage(folder, draws):
    """Whether it took place, since the runs remove and add files meanwhile."""
    with contextlib.suppress(OSError):
        if paths := sorted(folder.iterdir()):
            draws.choice(DAMAGES)(draws.choice(paths), draws)
            return True
    return False


def mount_small_disk(folder, size):
    """A tmpfs that only this process and its children see, and that goes with them. False if not allowed."""
    libc, user, group = ctypes.CDLL(None), os.geteuid(), os.getegid()
    if not hasattr(libc, "unshare") or libc.unshare(CLONE_NEWNS | (CLONE_NEWUSER if user else 0)):
        return False
    if user:
        try:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        except OSError:
            return False
    if libc.mount(None, b"/", None, ctypes.c_ulong(MS_PRIVATE_RECURSIVE), None):
        return False
    return libc.mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), b"size=%d" % size) == 0


def fill_disk(ballast):
    """As another program would. Only for the disk of `mount_small_disk`."""
    with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            pass
