"""Derives a cluster's certificates from its token, so that no file has to be made or shared.

Stub-only programs keep the authority in a file, so what a token gives must never change.
"""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from datetime import UTC, datetime
from typing import NamedTuple

#: The name that every service's certificate has, wherever the service runs.
SERVER_NAME = "opmesh"
#: The authority's name. It tells a certificate of another token from a user's own.
ISSUER = "opmesh token authority"

_RANDOM = re.compile(r"[0-9a-f]{32,}")
_FEWEST_DIGITS = 8
# The order of P-256. gRPC does not accept Ed25519.
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
# From before any unset clock, to what RFC 5280 reserves for "never".
_BEGINS, _ENDS = datetime(1960, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class Derived(NamedTuple):
    """In PEM: the authority, and the certificate and the key that all processes share."""

    ca: bytes
    cert: bytes
    key: bytes


def derive(token: str) -> Derived:
    # Imported here, since a worker's children are given the result and never need it.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import ExtendedKeyUsageOID

    seed = _seed(token)
    signer, key = (
        ec.derive_private_key(
            int.from_bytes(hmac.digest(seed, use, "sha512")) % (_ORDER - 1) + 1, ec.SECP256R1()
        )
        for use in (b"authority", b"service")
    )

    def issue(
        name: str, owner: ec.EllipticCurvePrivateKey, *more: tuple[x509.ExtensionType, bool]
    ) -> bytes:
        signs, public = owner is signer, owner.public_key()
        issuer, subject = (
            x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, each)])
            for each in (ISSUER, name)
        )
        identifier = x509.SubjectKeyIdentifier.from_public_key(public)
        serial = int.from_bytes(identifier.digest[:16])
        builder = x509.CertificateBuilder(issuer, subject, public, serial, _BEGINS, _ENDS)
        usage = x509.KeyUsage(
            digital_signature=not signs,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=signs,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        # Python 3.13 and later ask for each of these.
        for extension, critical in (
            (x509.BasicConstraints(ca=signs, path_length=0 if signs else None), True),
            (usage, True),
            (identifier, False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
            *more,
        ):
            builder = builder.add_extension(extension, critical)
        signed = builder.sign(signer, hashes.SHA256(), ecdsa_deterministic=True)
        return signed.public_bytes(serialization.Encoding.PEM)

    # With loopback's names, a program that dials a forwarded port needs no other setting.
    names = x509.SubjectAlternativeName(
        [
            *(x509.DNSName(name) for name in (SERVER_NAME, "localhost")),
            *(x509.IPAddress(ipaddress.ip_address(ip)) for ip in ("127.0.0.1", "::1")),
        ]
    )
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    return Derived(
        issue(ISSUER, signer),
        issue(SERVER_NAME, key, (names, False), (x509.ExtendedKeyUsage(uses), False)),
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ),
    )


def _seed(token: str) -> bytes:
    """Anyone can fetch a certificate and test guesses against it, so a guess has to be costly.

    Nobody guesses 128 random bits. A token of that form is spared the cost.
    """
    is_random = _RANDOM.fullmatch(token) and len(set(token)) >= _FEWEST_DIGITS
    blocks = 1 << 6 if is_random else 1 << 15
    return hashlib.scrypt(
        token.encode(), salt=b"opmesh certificates 1", n=blocks, r=8, p=1, maxmem=64 << 20
    )
