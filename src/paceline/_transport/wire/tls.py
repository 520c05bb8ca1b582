"""TLS 1.3 for links that leave a host.

No authority vouches for the certificate. Instead the handshake that follows, under the run's
secret, covers its digest. Whoever sits in the middle with another certificate fails that on both
sides, before anything else is sent.
"""

import datetime
import hashlib
import ssl
import tempfile


def client_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def server_context() -> tuple[ssl.SSLContext, bytes]:
    """A context with a new certificate, and the binding that a client will compute for it."""
    # Only a coordinator that listens beyond loopback should pay for this import.
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=paceline")
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now,
        not_valid_after=now + datetime.timedelta(days=3650),
    ).sign(key, None)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    # `ssl` reads keys only from files. This one is for our user alone, and is gone at once.
    with tempfile.NamedTemporaryFile() as file:
        file.write(
            key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
        )
        file.write(certificate.public_bytes(forms.Encoding.PEM))
        file.flush()
        context.load_cert_chain(file.name)
    return context, binding(certificate.public_bytes(forms.Encoding.DER))


def binding(certificate: bytes) -> bytes:
    return hashlib.sha256(certificate).digest()
