"""A machine with a full disk, with few of its cores given to us, or with another export at work."""

import errno
import os
import resource
import tempfile
from contextlib import contextmanager

import pytest
import torch

from marginal_abuse.errors import UserError
from marginal_abuse.files import file_names
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.backends import import_onnxruntime
from marginal_abuse.shipping import export, run_predictions

VOTES = "simulated:n_items=200"


@contextmanager
def files_of_at_most(n_bytes):
    """A longer write fails as on a full disk, also inside a compiled library."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("command", ["fit", "budget", "suggest --n 5"])
def test_a_full_temporary_folder_is_named(cli, encoder_folder, tmp_path, monkeypatch, command):
    encoder = encoder_folder("bert")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep half of a .pyc
    monkeypatch.chdir(tmp_path)
    with files_of_at_most(1500):  # the tokenizer's config fits, and its vocabulary does not
        result = cli(*command.split(), VOTES, "--encoder", encoder)
    assert result.status == 2
    assert f"folder {temporary}, which TMPDIR can move: File too large (os error" in result.err
    assert not file_names(temporary)


def test_a_run_folder_with_no_room_for_its_logs_is_named(cli, tmp_path, monkeypatch):
    def full(self, record):  # in a thread of its own
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", full)
    result = cli("fit", VOTES, "--encoder=scratch", "--out", tmp_path)
    assert result.status == 2
    assert f"Cannot write {tmp_path}: No space left on device." in result.err
    assert "warning: [Errno 28]" in result.err  # where Python would print a traceback


def test_an_export_that_is_overtaken_leaves_the_other_bundle(run, bundle, tmp_path, monkeypatch):
    names = file_names(bundle)
    monkeypatch.setattr(run_predictions, "complete_predictions", lambda _: bundle.rename(out))
    with pytest.raises(UserError, match="already holds a bundle"):
        export(run, out := tmp_path / "new")
    assert file_names(out) == names


@pytest.mark.parametrize(("asked", "expected"), [("", 1), ("5", 5)])
def test_threads_follow_the_cores_that_were_given(exported, monkeypatch, asked, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    threads, runtime = [], import_onnxruntime()
    session = runtime.InferenceSession

    def counting(graph, options, **others):
        threads.append(options.intra_op_num_threads)
        return session(graph, options, **others)

    monkeypatch.setattr(runtime, "InferenceSession", counting)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    for backend in ("onnx", "torch"):
        Scorer.load(exported[1], backend=backend)
    assert threads == [expected] * 2
