"""Whom the relay trusts, and the certificate authority that it makes for one suite."""

import os
import re
import ssl
import threading
from contextlib import suppress
from pathlib import Path

import certifi

# Each names a file of certificate authorities for some clients.
_TRUST_VARIABLES = (
    "AWS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def _trusted() -> bytes:
    """The system's authorities, and those that the command itself would have been given."""
    files = {certifi.where(), ssl.get_default_verify_paths().openssl_cafile}
    files.update(filter(None, map(os.environ.get, _TRUST_VARIABLES)))
    found: dict[bytes, None] = {}
    for file in sorted(files):
        with suppress(OSError):
            found |= dict.fromkeys(_CERTIFICATE.findall(Path(file).read_bytes()))
    return b"\n".join(found) + b"\n"


def verifying_context() -> ssl.SSLContext:
    """For the relay's own connections to services."""
    context = ssl.create_default_context()
    context.load_verify_locations(cadata=_trusted().decode("ascii", "ignore"))
    context.set_alpn_protocols(["http/1.1"])
    return context


class Authority:
    """Its key never leaves this process, and only the command is told to trust it."""

    def __init__(self, folder: Path) -> None:
        import trustme  # it is slow to import, and most suites need none

        self._authority = trustme.CA(organization_name="agentidem-otel")
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._lock = threading.Lock()
        bundle = folder / "authorities.pem"
        bundle.write_bytes(self._authority.cert_pem.bytes() + _trusted())
        self.environment = dict.fromkeys(_TRUST_VARIABLES, str(bundle))

    def context_for(self, host: str) -> ssl.SSLContext:
        """With which the relay answers as this host."""
        with self._lock:
            if host not in self._contexts:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.set_alpn_protocols(["http/1.1"])
                self._authority.issue_cert(host).configure_cert(context)
                self._contexts[host] = context
            return self._contexts[host]
