"""`kernqd certificate`: a self-signed certificate to get started with."""

from __future__ import annotations

import argparse
import datetime
import ipaddress
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from kernqd.cli.flags import Commands
from kernqd.settings import SettingsError, count


def add_to(commands: Commands) -> None:
    command = commands.add_parser("certificate", help="make a self-signed TLS certificate")
    command.set_defaults(action=_write)
    command.add_argument(
        "hosts", nargs="*", help="Names or addresses by which clients reach this host."
    )
    command.add_argument("--out", type=Path, default=Path(), help="The folder for the two files.")
    command.add_argument("--days", type=count, default=825, help="How long it is valid.")


def self_signed(hosts: Sequence[str], days: int) -> tuple[bytes, bytes]:
    """Return a certificate and its key, as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def alternative(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            return x509.DNSName(host.encode("idna").decode())

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, hosts[0][:64])])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName(map(alternative, hosts)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), secret


def _write(options: argparse.Namespace) -> None:
    hosts = [*(options.hosts or [socket.gethostname()]), "localhost", "127.0.0.1", "::1"]
    public, private = (options.out.absolute() / name for name in ("kernqd.crt", "kernqd.key"))
    if public.exists() or private.exists():
        raise SettingsError(f"{public} or its key exists. Move them away, or choose another --out.")
    try:
        certificate, key = self_signed(list(dict.fromkeys(hosts)), options.days)
        options.out.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(private, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(key)
        public.write_bytes(certificate)
    except (OSError, ValueError, OverflowError) as error:
        raise SettingsError(f"The certificate cannot be made: {error}.") from None
    print(f"# Add these to the config, and give {public.name} to users for kernq login.")
    print(f'tls_certificate = "{public}"\ntls_key = "{private}"')
