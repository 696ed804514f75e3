"""The consortium's signing key, and the certificates that it issues to the parties."""

import ipaddress
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import NameOID

from fedkin.core.errors import InputError
from fedkin.storage import files
from fedkin_pipelines.network import certificates, kits
from fedkin_pipelines.network.kits import ROOT, Kit

KEY = "signing.key"
ROOT_LIFE = timedelta(days=7305)
"""Twenty years."""
CERTIFICATE_LIFE = timedelta(days=360)
CLOCK_ALLOWANCE = timedelta(days=1)
"""A certificate is valid from this long before it was made, for parties whose clocks are slow."""
ROOT_BITS = 3072
PARTY_BITS = 2048
ROOT_USAGE = x509.KeyUsage(
    digital_signature=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


@dataclass(frozen=True)
class Signer:
    """The signing key, with its own certificate: the root that every party trusts."""

    key: rsa.RSAPrivateKey
    root: x509.Certificate

    @classmethod
    def create(cls, folder: Path) -> "Signer":
        """Make a new signing key, and write it into a folder for its owner alone to read."""
        key = _new_key(ROOT_BITS)
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedkin")])
        draft = (
            _draft(name, key, ROOT_LIFE)
            .issuer_name(name)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(ROOT_USAGE, critical=True)
        )
        root = _sign(draft, key)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        _write_key(folder / KEY, key)
        _write_certificate(folder / ROOT, root)
        return cls(key, root)

    @classmethod
    def read(cls, folder: Path) -> "Signer":
        """Return the signing key in a folder.

        Raises:
            InputError: If it is missing or damaged, or its root would not outlive a certificate.
        """
        try:
            key = serialization.load_pem_private_key((folder / KEY).read_bytes(), password=None)
        except OSError as error:
            raise InputError(
                f"Cannot read the signing key {folder / KEY}: {error.strerror}."
                " If you keep its folder elsewhere, name that with --signing."
            ) from error
        except (ValueError, TypeError) as error:
            raise InputError(f"{folder / KEY} is damaged, or is not fedkin's.") from error
        root = certificates.read(folder / ROOT)
        if not isinstance(key, rsa.RSAPrivateKey) or key.public_key() != root.public_key():
            raise InputError(f"{folder / KEY} does not belong to {folder / ROOT}.")
        now = certificates.now()
        if now < root.not_valid_before_utc:
            raise InputError(certificates.slow_clock(root))
        if root.not_valid_after_utc < now + CERTIFICATE_LIFE:
            raise InputError(
                f"The consortium's root certificate ends on {root.not_valid_after_utc:%Y-%m-%d},"
                " before a new certificate would. Run `fedkin sites init` again."
            )
        return cls(key, root)

    @property
    def fingerprint(self) -> str:
        """The hash of the root, which tells one consortium's signing key from another's."""
        return self.root.fingerprint(hashes.SHA256()).hex()

    def issue(self, kit: Kit) -> int:
        """Write a new key and its certificate into a kit, and return the serial number."""
        key = _new_key(PARTY_BITS)
        names = x509.SubjectAlternativeName([_alternative_name(kit.flare_name)])
        draft = (
            _draft(_subject(kit), key, CERTIFICATE_LIFE)
            .issuer_name(self.root.subject)
            .add_extension(names, critical=False)
        )
        certificate = _sign(draft, self.key)
        _write_key(kit.key_file, key)
        _write_certificate(kit.certificate_file, certificate)
        _write_certificate(kit.root_file, self.root)
        return certificate.serial_number


def _new_key(bits: int) -> rsa.RSAPrivateKey:
    """Return an RSA key, which is the kind that FLARE signs its logins with."""
    return rsa.generate_private_key(public_exponent=65537, key_size=bits)


def _subject(kit: Kit) -> x509.Name:
    """Return a party's name, organisation and role, in the fields where FLARE looks for them."""
    fields = {NameOID.COMMON_NAME: kit.flare_name, NameOID.ORGANIZATION_NAME: kit.organisation}
    if kit.role == "admin":
        fields[NameOID.UNSTRUCTURED_NAME] = kits.ANALYSTS_ROLE
    return x509.Name([x509.NameAttribute(field, text) for field, text in fields.items()])


def _alternative_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _draft(subject: x509.Name, key: rsa.RSAPrivateKey, life: timedelta) -> x509.CertificateBuilder:
    now = certificates.now()
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(_serial_number(now))
        .not_valid_before(now - CLOCK_ALLOWANCE)
        .not_valid_after(now + life)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _serial_number(now: datetime) -> int:
    """Return a number that grows with time, so that "all earlier certificates" is one bound."""
    microseconds = (now - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)
    return microseconds << 64 | secrets.randbits(64)


def _sign(draft: x509.CertificateBuilder, key: rsa.RSAPrivateKey) -> x509.Certificate:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    return draft.add_extension(issuer, critical=False).sign(key, hashes.SHA256())


def _write_key(path: Path, key: rsa.RSAPrivateKey) -> None:
    text = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    files.write(path, text)
    path.chmod(0o600)


def _write_certificate(path: Path, certificate: x509.Certificate) -> None:
    files.write(path, certificate.public_bytes(serialization.Encoding.PEM))
