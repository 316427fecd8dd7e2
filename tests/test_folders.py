"""A folder is replaced whole or not at all, whichever step fails and wherever a kill falls."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

from ortgrad import OrtgradError, scratch, stand_in
from ortgrad.files import replacing
from ortgrad.folders import Destination, recover
from ortgrad.guard import guarding, protect

MINE = {"notes.txt": "mine", "runs/log.jsonl": "mine"}
OLD = {"a.onnx": "old", "a.onnx.data": "old", "onnx/b.onnx": "old", "stale/config.json": "old"}
NEW = {"a.onnx": "new", "onnx/b.onnx": "new", "more/config.json": "new"}
BEFORE, AFTER = MINE | OLD, MINE | NEW | {"previous/stale/config.json": "old"}
STEPS = [(os, name) for name in "rename replace link fsync".split()]
STEPS += [(stand_in, "_exchange"), (shutil, "rmtree"), (scratch, "_claim")]
FINER_STEPS = [*STEPS[:-2], *((os, name) for name in ("mkdir", "rmdir", "unlink"))]
OUT = Path("home/out")

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux exchanges folders")


@pytest.fixture(autouse=True)
def _an_earlier_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it would take most of the time
    fill(OUT, BEFORE)


@pytest.fixture(params=[pytest.param(True, marks=on_linux), False], ids=["stand-in", "in place"])
def exchanges(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "a mount point")

    if not request.param:
        monkeypatch.setattr(stand_in, "_exchange", refuse)
    return request.param


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder, *, hidden=True):
    found = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
    return {name: x.read_text() for name, x in found.items() if hidden or name[0] != "."}


def destination(path=OUT):
    names = [Path(name) for name in NEW]
    return Destination(Path(path), names, [Path("a.onnx.data")], [Path("stale/config.json")])


def export(path=OUT):
    with destination(path).replacing() as staged:
        fill(staged, NEW)


def export_with(before_each_step, steps=STEPS):
    """Calls the function before each change of the file system, but for its own."""
    busy = []

    def watched(function):
        def step(*arguments, **keywords):
            if not busy:
                busy.append(True)
                try:
                    before_each_step()
                finally:
                    busy.clear()
            return function(*arguments, **keywords)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for module, name in steps:
            patch.setattr(module, name, watched(getattr(module, name)))
        export()


@pytest.mark.slow
def test_a_kill_at_any_step(exchanges):
    """A copy of the disk is what a kill would leave: the same files, and nobody holds a lock."""
    copies = []

    def copy():
        copies.append(shutil.copytree("home", Path(f"killed/{len(copies)}")) / "out")

    export_with(copy, FINER_STEPS)
    outcomes = []
    for folder in copies:
        left = contents(folder, hidden=False)
        assert left.items() <= BEFORE.items() or left.items() <= AFTER.items()
        assert left.items() >= MINE.items()
        if exchanges:
            assert left in (BEFORE, AFTER)
        elif any(name.endswith(".onnx") for name in left):  # then it has all that it needs
            settings = {name for name in BEFORE | AFTER if not name.endswith(".onnx")}
            assert left.keys() & settings in (BEFORE.keys() & settings, AFTER.keys() & settings)
        recover(folder)
        assert contents(folder) in (BEFORE, AFTER)
        assert [*folder.parent.iterdir()] == [folder]
        outcomes.append(contents(folder) == AFTER)
    assert outcomes == sorted(outcomes) and {*outcomes} == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["once", "for good", "Ctrl-C"])
def test_a_failure_at_any_step(exchanges, fault):
    failures = 0
    for at in itertools.count():
        steps = itertools.count()

        def fail(at=at, steps=steps):
            if (step := next(steps)) == at or (step > at and fault == "for good"):
                raise KeyboardInterrupt if fault == "Ctrl-C" else OSError(errno.ENOSPC, "No space")

        try:
            export_with(fail)
            allowed = [AFTER]
        except (OrtgradError, KeyboardInterrupt):
            allowed, failures = [BEFORE, AFTER], failures + 1
        if fault == "for good":
            recover(OUT)
        assert contents(OUT, hidden=False) in allowed
        if next(steps) <= at:
            break
        shutil.rmtree("home")
        fill(OUT, BEFORE)
    assert failures > 10


def test_a_failed_write_leaves_nothing_and_names_the_real_file():
    for path in (OUT, Path("home/new")):
        with (
            pytest.raises(OrtgradError, match=f"{path}/a.onnx.: No space"),
            destination(path).replacing() as staged,
            replacing(staged / "a.onnx"),
        ):
            raise OSError(errno.ENOSPC, "No space")
    assert contents(OUT) == BEFORE and [*Path("home").iterdir()] == [OUT]


@pytest.mark.parametrize("way", ["path", "link", "working directory"])
def test_it_stays_the_same_folder_with_the_same_open_files(way, monkeypatch):
    folder, inode = OUT.absolute(), OUT.stat().st_ino
    Path("link").symlink_to(OUT)
    (OUT / "a.onnx").chmod(0o640)
    if way == "working directory":
        monkeypatch.chdir(OUT)
    with (folder / "runs/log.jsonl").open("a") as log:
        export({"path": OUT, "link": "link", "working directory": "."}[way])
        log.write(" still")
    assert contents(folder) == AFTER | {"runs/log.jsonl": "mine still"}
    assert folder.stat().st_ino == inode and not (folder / "stale").exists()
    assert (folder / "a.onnx").stat().st_mode & 0o777 == 0o640


def test_what_others_write_meanwhile_stays():
    written = {}

    def write():
        written[name := f"runs/{len(written)}"] = "theirs"
        (OUT / name).write_text("theirs")

    export_with(write)
    assert contents(OUT) == AFTER | written


def test_what_is_in_the_way_is_refused_at_once_and_again_later():
    def assert_refused(message):
        before = contents(Path("home"))
        for attempt in (destination().check, export):
            with pytest.raises(OrtgradError, match=message), guarding():
                attempt()
        assert contents(Path("home")) == before

    with guarding():
        protect(OUT / "stale/config.json")
        assert_refused("also an input")
    (OUT / "more/config.json").mkdir(parents=True)
    assert_refused("is a folder")
    shutil.rmtree(OUT / "more")
    (OUT / "more").symlink_to("runs")
    assert_refused("is a link")


def test_a_file_that_was_not_planned_replaces_nothing():
    with pytest.raises(OrtgradError, match="did not name"), destination().replacing() as staged:
        fill(staged, NEW | {"notes.txt": "new"})
    assert contents(OUT) == BEFORE


def test_recovery_replaces_nothing_and_stays_inside_the_folder():
    fill(Path("elsewhere"), {"file": "theirs"})
    (OUT / "link").symlink_to("../../elsewhere")
    first, second = (OUT / f".ortgrad-00000000000{n}.tmp" for n in "ab")
    fill(first, {"lock": "", "ready/a.onnx": "forged", "ready/link/planted": "forged"})
    fill(second, {"lock": ""})
    (second / "old").symlink_to("../../../elsewhere")
    recover(OUT)
    assert contents(Path("elsewhere")) == {"file": "theirs"}
    assert contents(OUT, hidden=False) == BEFORE
