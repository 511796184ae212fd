"""The certificates that a token implies."""

import hashlib
import pickle
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from opmesh_runtime.rpc import authority
from opmesh_runtime.rpc.credentials import Credentials

RANDOM = "00112233445566778899aabbccddeeff"


def shake_hands(dialling, serving, name="opmesh"):
    """Returns the cipher."""
    near, far = socket.socketpair()
    with ThreadPoolExecutor() as pool, near, far:
        served = pool.submit(serving.wrap_socket, far, server_side=True)
        with dialling.wrap_socket(near, server_hostname=name) as connection, served.result():
            return connection.cipher()[0]


@pytest.mark.parametrize(
    ("token", "digest"), [(RANDOM, "a9c85d5c396c3c96"), ("hunter2", "999beea63d6b1d58")]
)
def test_a_token_gives_the_authority_that_programs_have_saved(token, digest):
    assert hashlib.sha256(authority.derive(token).ca).hexdigest()[:16] == digest


@pytest.mark.parametrize("name", ["opmesh", "localhost", "127.0.0.1", "::1"])
def test_the_strictest_checks_accept_the_certificate(name):
    strict = ssl.create_default_context(cadata=authority.derive(RANDOM).ca.decode())
    strict.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    assert "GCM" in shake_hands(strict, Credentials(RANDOM).serving(mutual=False), name)


def test_only_the_same_token_is_trusted_at_whatever_address():
    context, name = Credentials(RANDOM).dialling("some-host")
    assert shake_hands(context, Credentials(RANDOM).serving(mutual=True), name)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(context, Credentials(RANDOM[::-1]).serving(mutual=False), name)


@pytest.mark.parametrize(
    ("token", "costly"),
    [(RANDOM, False), (RANDOM[:31], True), ("ab" * 32, True), ("a long phrase " * 4 + ".", True)],
)
def test_each_guess_at_a_token_that_may_be_guessed_is_costly(token, costly, monkeypatch):
    memory = []

    def scrypt(secret, *, n, r, **_):
        memory.append(128 * n * r)
        return secret

    monkeypatch.setattr(hashlib, "scrypt", scrypt)
    authority.derive(token)
    assert (sum(memory) >= 32 << 20) == costly


def test_a_copy_for_another_process_has_the_certificates():
    copy = pickle.loads(pickle.dumps(Credentials(RANDOM)))
    assert vars(copy)["certificates"] is not None
    assert shake_hands(copy.dialling("host")[0], Credentials(RANDOM).serving(mutual=True))


@pytest.mark.parametrize("plain", [Credentials(None), Credentials(RANDOM, tls_off=True)])
def test_there_are_none_without_a_token_or_with_tls_off(plain):
    assert plain.dialling("host") is None and plain.serving(mutual=False) is None
