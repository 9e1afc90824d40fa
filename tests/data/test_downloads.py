"""Named data sets, with the network replaced by a stand-in."""

import hashlib
import io

import pytest
import requests

from marginal_abuse.data.datasets import DATA_SETS, DataSet

VOTES = b"item,rater,label\na,r,1\n"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Answer each request with a status and content, or an error. Returns the URLs asked for."""
    files = {"votes.csv": hashlib.sha256(VOTES).hexdigest()}
    monkeypatch.setitem(DATA_SETS, "tiny", DataSet("https://data.invalid", "Simulated", files))
    monkeypatch.setenv("MARGINAL_ABUSE_DATA", str(tmp_path))
    monkeypatch.delenv("MARGINAL_ABUSE_OFFLINE")

    def serve(content, status=200):
        asked = []

        def send(self, request, **_):
            asked.append(request.url)
            if isinstance(content, Exception):
                raise content
            response = requests.Response()
            response.status_code, response.raw = status, io.BytesIO(content)
            return response

        monkeypatch.setattr(requests.Session, "send", send)
        return asked

    return serve


def test_a_set_is_downloaded_once_and_again_if_damaged(serve, cli, tmp_path):
    asked = serve(VOTES)
    assert cli("aggregate", "tiny").status == cli("aggregate", "tiny").status == 0
    assert asked == ["https://data.invalid/votes.csv"]
    (tmp_path / "tiny" / "votes.csv").write_bytes(VOTES[:-3])
    assert cli("aggregate", "tiny").out.splitlines()[1].startswith("a,1,1")
    assert len(asked) == 2


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((b"<html>Sign in</html>",), "SHA256"),
        ((b"", 404), "404"),
        ((requests.ConnectionError("no route"),), "no route"),
    ],
)
def test_a_failed_download_names_its_cause_and_leaves_nothing(serve, cli, tmp_path, answer, cause):
    serve(*answer)
    result = cli("aggregate", "tiny")
    assert result.status == 2
    assert cause in result.err
    assert "MARGINAL_ABUSE_DATA" in result.err
    assert not list(tmp_path.glob("tiny/*"))
