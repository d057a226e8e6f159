"""Replaces the model in a folder so that one whole model can be read there at every moment.

The new files are written to `.rabbet-save/new` inside the folder, and stay there until links to
all of them have taken the old files' places. `config.json` leaves first and arrives last. So a
folder that has one holds a whole model, old or new, and for a folder that has none, the model is
the one in `.rabbet-save/new`.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

_CONFIG = "config.json"
_WORK = ".rabbet-save"
_NEW = Path(_WORK, "new")
_MODEL_FILE = re.compile(
    r"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
)
# What a killed save of an earlier release left behind.
_LEFTOVER = re.compile(r"\.(saving|previous)-[a-z0-9_]{8}")


def unfinished_save(folder: Path) -> Path | None:
    """Where the model is, relative to `folder`, if a save was killed while it moved files."""
    return _NEW if (folder / _NEW).is_dir() and not (folder / _CONFIG).exists() else None


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files replace the model in `folder` unless the block raises."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(folder):
            if unfinished_save(folder):
                _move_in(folder)
            _clean(folder)
            try:
                scratch = _empty_folder(folder / _WORK / "scratch")
                yield scratch
                scratch.rename(folder / _NEW)
                _move_in(folder)
            except BaseException:
                # If the old files could not even be put back, the new ones are the only model.
                if not (folder / _WORK / "old" / _CONFIG).exists():
                    _clean(folder)
                raise
            _clean(folder)
            for path in folder.iterdir():
                if _LEFTOVER.fullmatch(path.name) and path.is_dir():
                    shutil.rmtree(path)
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make saves to one folder take turns. The system releases the lock of a killed process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no locks.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _move_in(folder: Path) -> None:
    links, old = (_empty_folder(folder / _WORK / name) for name in ("links", "old"))
    incoming = {path.name for path in (folder / _NEW).iterdir()}
    for name in incoming:
        try:
            os.link(folder / _NEW / name, links / name)
        except OSError:
            # Some file systems have no hard links.
            shutil.copy2(folder / _NEW / name, links / name)
    outgoing = {
        path.name
        for path in folder.iterdir()
        if not path.is_dir() and (path.name in incoming or _MODEL_FILE.fullmatch(path.name))
    }
    moves = [(folder / n, old / n) for n in sorted(outgoing, key=lambda name: name != _CONFIG)]
    moves += [(links / n, folder / n) for n in sorted(incoming, key=lambda name: name == _CONFIG)]
    started = []
    try:
        for origin, target in moves:
            started.append((origin, target))
            origin.replace(target)
    except BaseException:
        for origin, target in reversed(started):
            if not os.path.lexists(origin):
                target.replace(origin)
        raise


def _empty_folder(path: Path) -> Path:
    if path.exists():
        shutil.rmtree(path)
    path.mkdir(parents=True)
    return path


def _clean(folder: Path) -> None:
    if (folder / _NEW).exists():
        # Renamed first, so that a half-deleted model is never taken for a whole one.
        (folder / _NEW).rename(folder / _WORK / "scratch")
    if (folder / _WORK).exists():
        shutil.rmtree(folder / _WORK)
