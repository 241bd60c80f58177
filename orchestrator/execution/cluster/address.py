"""Validates a cluster's address, and reads its authentication token."""

import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

from offsweep.core.errors import InputError

CONNECT_TIMEOUT_SECONDS = 10
DEFAULT_DASHBOARD_URL = "http://127.0.0.1:8265"
"""The local end of the SSH tunnel that `ray dashboard` opens."""
TOKEN_HINT = "put the cluster's token in ~/.ray/auth_token, or in RAY_AUTH_TOKEN"


def is_dashboard_url(address: str | None) -> bool:
    return (address or "").startswith(("http://", "https://"))


def check_address(address: str) -> None:
    """Raise `InputError` if `address` is malformed or unreachable.

    Without this check, Ray would retry an unreachable address for minutes.
    """
    if address == "auto":  # Ray finds the cluster that this machine belongs to
        return
    if "@" in address:
        raise InputError(f"the address contains credentials, which would be logged; {TOKEN_HINT}")
    has_scheme = "://" in address
    try:
        url = urlsplit(address if has_scheme else f"//{address}")
        port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    except ValueError:
        port = None
    if not (port and url.hostname) or (has_scheme and not is_dashboard_url(address)):
        raise InputError(
            f"{address} is not a valid cluster address; use the dashboard's URL, such as "
            f"{DEFAULT_DASHBOARD_URL}, or, on a node of the cluster, auto or HOST:6379"
        )
    try:
        socket.create_connection((url.hostname, port), CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        diagnostic_hint = "is Ray running"
        if is_dashboard_url(address):
            diagnostic_hint += ", and is `ray dashboard` forwarding its port"
        raise InputError(f"cannot connect to {address} ({error}); {diagnostic_hint}?") from None


def read_auth_token() -> str | None:
    """Return Ray's authentication token, if any, using the same lookup order as Ray."""
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    token_path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
    return token_path.read_text("utf-8-sig").strip() if token_path.is_file() else None


def make_authentication_error(address: str) -> InputError:
    problem = "rejected the token" if read_auth_token() else "requires a token"
    return InputError(f"the cluster at {address} {problem}; {TOKEN_HINT}")
