"""Hosts as IP addresses, and the networks that a user admits beside a run's own."""

import ipaddress
import logging
import os
import socket
from collections.abc import Iterable

from yarn_bootstrap.errors import UsageError

VARIABLE = "YARN_BOOTSTRAP_ALLOW_HOSTS"
ANY = "any"
LOOPBACK = [ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1")]
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
LOCAL_HOST = "127.0.0.1"


def plain(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Without a zone, and as IPv4 if a socket for both kinds has dressed it as IPv6."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return getattr(parsed, "ipv4_mapped", None) or parsed


def resolve(host: str) -> set[str]:
    try:
        return {str(plain(str(info[4][0]))) for info in socket.getaddrinfo(host.strip("[]"), None)}
    except socket.gaierror as error:
        logging.warning("cannot find the address of %s: %s", host, error)
        return set()


def sources_towards(hosts: Iterable[str]) -> set[str]:
    """The addresses that our connections to these hosts come from. Nothing is sent."""
    found = set()
    for address in {address for host in set(hosts) for address in resolve(host)}:
        try:
            with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((address, 9))
                found.add(probe.getsockname()[0].partition("%")[0])
        except OSError as error:
            logging.debug("No connection of ours can go to %s: %s", address, error)
    return found


def allowed(text: str | None = None) -> list[Network] | None:
    """Loopback and what the user adds, or None for anyone."""
    text = os.environ.get(VARIABLE, "") if text is None else text
    if text.strip().lower() == ANY:
        return None
    try:
        return LOOPBACK + [ipaddress.ip_network(each, strict=False) for each in text.replace(",", " ").split()]
    except ValueError as error:
        raise UsageError(f"--allow-hosts ({VARIABLE}) is `any`, or networks like 10.1.0.0/16: {error}") from None


def is_within(address: str, networks: Iterable[Network]) -> bool:
    return any(plain(address) in network for network in networks)
