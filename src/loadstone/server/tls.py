"""The server's certificate, and those that it asks of clients."""

import ssl
from pathlib import Path
from typing import NoReturn

from loadstone.checkpoint import printable
from loadstone.errors import SettingsError
from loadstone.server.settings import ServerSettings


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    certificate, key, authorities = settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs
    if certificate is None:
        if key or authorities or settings.ssl_cert_reqs:
            raise SettingsError("TLS needs the server's certificate. Give it with --ssl-certfile.")
        return None
    if settings.ssl_cert_reqs and not authorities:
        raise SettingsError("Clients' certificates cannot be checked without their issuer's. Give --ssl-ca-certs.")
    for path in filter(None, (certificate, key, authorities)):
        if not Path(path).is_file():
            raise SettingsError(f"Cannot set up TLS: there is no file {printable(path)}. Check its path.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    try:
        context.load_cert_chain(certificate, key, password=_refuse_password)
        if authorities:
            context.load_verify_locations(authorities)
    except OSError as error:
        raise SettingsError(
            f"Cannot set up TLS with {printable(certificate)} ({error.strerror}). --ssl-certfile, --ssl-keyfile and "
            "--ssl-ca-certs take readable PEM files, and the key must be the certificate's own."
        ) from None
    return context


def _refuse_password() -> NoReturn:
    raise SettingsError("The TLS key is encrypted. Save it without a password: openssl pkey -in KEY -out PLAIN.")
