"""Reads certificates, and puts what their dates mean into words."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from fedkin.core.errors import InputError
from fedkin_pipelines.network.kits import Kit

NOTICE = timedelta(days=30)
"""How long ahead a certificate's expiry is announced."""
MOMENT = "%Y-%m-%d %H:%M UTC"


def now() -> datetime:
    """Return the time by this machine's clock."""
    return datetime.now(UTC)


def read(path: Path) -> x509.Certificate:
    """Return the certificate in a file, or raise `InputError`."""
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the certificate {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged, or is not a certificate.") from error


def fault(kit: Kit, certificate: x509.Certificate, whose: str) -> str | None:
    """Return why a certificate is not valid by this machine's clock, or None if it is.

    Args:
        kit: The kit of the party that is told.
        certificate: Its own certificate, or another party's.
        whose: Names the certificate's owner, as in "the server".
    """
    if now() < certificate.not_valid_before_utc:
        return slow_clock(certificate)
    if now() > certificate.not_valid_after_utc:
        return (
            f"The certificate of {whose} expired on {certificate.not_valid_after_utc:%Y-%m-%d},"
            f" and this machine's clock says {now():{MOMENT}}. {_remedy(kit)}"
        )
    return None


def notice(kit: Kit, certificate: x509.Certificate, whose: str) -> str | None:
    """Return an announcement if a certificate expires soon. The arguments are those of `fault`."""
    end = certificate.not_valid_after_utc
    if not now() <= end <= now() + NOTICE:
        return None
    return f"The certificate of {whose} expires on {end:{MOMENT}}. {_remedy(kit)}"


def slow_clock(certificate: x509.Certificate) -> str:
    """Return the message for a clock that stands before a certificate was made."""
    return (
        f"This machine's clock is wrong: it says {now():{MOMENT}}, and the certificates are valid"
        f" only from {certificate.not_valid_before_utc:{MOMENT}}. If the clock is right, then the"
        " coordinator's was wrong when they were made."
    )


def _remedy(kit: Kit) -> str:
    """Say how to get a new certificate. One whose root ends with it cannot be renewed."""
    root_ends = read(kit.root_file).not_valid_after_utc
    if root_ends < read(kit.certificate_file).not_valid_after_utc + timedelta(days=1):
        return "The coordinator has to run `fedkin sites init` again."
    return "The coordinator renews it with `fedkin sites renew`."
