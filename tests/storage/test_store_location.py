import socket

import pytest
from s3_server import use_endpoint

from opledger.storage.location import checked_location
from opledger.storage.remote import bucket


@pytest.fixture
def closed_port(monkeypatch):
    """Settings for a server that refuses connections, on a port that this test holds."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        use_endpoint(monkeypatch, f"http://user:hunter2@127.0.0.1:{held.getsockname()[1]}")
        monkeypatch.setattr(bucket, "_ATTEMPTS", 1)
        yield held.getsockname()[1]


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/store",
        "s3://key:hunter2/more@bucket",
        "s3:/key:hunter2@bucket",
        "s3://bucket/store?secret=hunter2",
        "https://key:hunter2@127.0.0.1/bucket",
        "gs://hunter2",
        "s3://bucket/../hunter2",
        "s3://",
        "",
    ],
)
def test_a_url_with_a_secret_or_a_mistake_is_refused_without_being_repeated(opledger, closed_port, tmp_path, url):
    result = opledger("publish", "--store", url, "--json")
    assert (result.status, list(tmp_path.iterdir())) == (2, [])
    assert "hunter2" not in result.out + result.err


def test_spellings_of_a_location_agree(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert checked_location("s3://bucket/team/store/") == "s3://bucket/team/store"
    assert checked_location("s3://bucket") == "s3://bucket"
    assert checked_location("me@host") == str(tmp_path / "me@host")


def test_a_server_that_has_never_answered_stops_the_command(opledger, closed_port):
    result = opledger("rollback", "--list", "--store", "s3://bucket/store")
    assert result.status == 1
    assert f"s3://bucket/store cannot be reached at 127.0.0.1:{closed_port}" in result.err
    assert "hunter2" not in result.err


def test_a_malformed_endpoint_is_not_repeated(opledger, closed_port, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"user:hunter2@127.0.0.1:{closed_port}")
    result = opledger("publish", "--store", "s3://bucket/store")
    assert result.status == 2
    assert "AWS_ENDPOINT_URL" in result.err and "hunter2" not in result.err


def test_half_a_pair_of_keys_is_explained(opledger, closed_port, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "")
    result = opledger("publish", "--store", "s3://bucket/store")
    assert result.status == 2
    assert "AWS_SECRET_ACCESS_KEY" in result.err


@pytest.mark.parametrize(("disabled", "asked"), [(None, False), ("true", False), ("false", True)])
def test_instance_metadata_is_a_source_of_credentials_only_on_request(disabled, asked):
    """Looks at the list of sources alone. No client is made."""
    session = bucket._session({"AWS_EC2_METADATA_DISABLED": disabled} if disabled else {})
    assert ("iam-role" in [each.METHOD for each in session.get_component("credential_provider").providers]) == asked
