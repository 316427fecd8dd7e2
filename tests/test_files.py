"""Replacing a file: what it keeps of the old one, and what it clears."""

import errno
import os
import stat
import threading
from pathlib import Path

import numpy as np
import pytest

from ortgrad import OrtgradError, scratch
from ortgrad.files import check_destination, keep_beside, replacing
from ortgrad.guard import guarding, protect
from ortgrad.tensor_files import write_tensors


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text="new"):
    with replacing(path) as temporary:
        temporary.write_text(text)


def write_zeros(path):
    write_tensors(path, {"w": np.zeros(2)}, {})


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def listing():
    return sorted(file.name for file in Path().iterdir())


@pytest.mark.parametrize("writer", [write, write_zeros])
def test_a_new_file_has_the_usual_mode_and_a_replaced_one_its_own(writer):
    Path("usual").touch()
    writer("file")
    assert mode("file") == mode("usual")
    for wanted in (0o600, 0o664, 0o444):
        Path("file").chmod(wanted)
        writer("file")
        assert mode("file") == wanted


def test_others_cannot_read_a_file_while_it_is_written():
    with replacing("file") as temporary:
        assert mode(temporary.parent) & 0o077 == 0


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed(exists):
    Path("link").symlink_to("store/file")
    if exists:
        write("store/file", "old")
    write("link")
    assert Path("link").is_symlink() and Path("store/file").read_text() == "new"


def test_a_file_system_without_syncing_of_folders_locks_or_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            refuse()

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(scratch, "_lock", refuse)
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    with replacing("file.txt") as temporary:
        temporary.write_text("old")
        write("other")  # which cannot tell that the first is alive
    kept = keep_beside("file.txt", "old")
    write("file.txt")
    assert (kept.read_text(), Path("file.txt").read_text()) == ("old", "new")


def test_a_write_clears_what_is_abandoned_and_nothing_else():
    write(".ortgrad-0123456789ab.tmp/.tmp-of-a-library")
    write("mine/file")
    Path(".ortgrad-00000000000a.tmp").symlink_to("mine")
    for name in (".ortgrad-00000000000c.tmp", ".ortgrad-notes.tmp"):
        Path(name).touch()
    with replacing("slow") as temporary:
        temporary.write_text("slow")
        write("quick")
    assert Path("slow").read_text() == "slow" and [*Path("mine").iterdir()] == [Path("mine/file")]
    hidden = [".ortgrad-00000000000a.tmp", ".ortgrad-00000000000c.tmp", ".ortgrad-notes.tmp"]
    assert listing() == [*hidden, "mine", "quick", "slow"]


@pytest.mark.slow
def test_writers_in_one_folder_do_not_clear_each_other():
    def count(name):
        for n in range(100):
            write(name, str(n))

    threads = [threading.Thread(target=count, args=[name]) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {name: Path(name).read_text() for name in listing()} == dict.fromkeys("abcd", "99")


def test_a_destination_is_checked_without_writing():
    Path("in").touch()
    Path("link").symlink_to("in")
    Path("hard").hardlink_to("in")
    with guarding():
        protect("in")
        check_destination("new/out")
        for name, message in [
            ("link", "also an input"),
            ("hard", "also an input"),
            ("new/../new/out", "two outputs"),
            ("in/out", "Cannot"),
            (".", "Cannot"),
        ]:
            with pytest.raises(OrtgradError, match=message):
                check_destination(name)
    assert listing() == ["hard", "in", "link"]


def test_an_input_is_known_after_a_change_of_folder_and_after_it_is_made_anew(monkeypatch):
    write("a/in")
    write("a/next")
    with guarding():
        protect("a/in")
        Path("a/next").replace("a/in")
        monkeypatch.chdir("a")
        with pytest.raises(OrtgradError, match="also an input"):
            write("in")
