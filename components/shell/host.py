"""Who can reach the page, and where."""

import ipaddress
import os
import socket

import psutil


def on_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


def is_local(host: str) -> bool:
    """Whether only this machine's own user can reach the page."""
    if on_space():
        return False
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def addresses_to_join(host: str, port: int) -> list[str]:
    """What others on the network type into a browser. A wildcard stands for each interface that is up."""
    if host.strip("[]") not in ("0.0.0.0", "::"):
        return [] if is_local(host) else [f"http://{host}:{port}"]
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == socket.AF_INET
    ]
    return [f"http://{each}:{port}" for each in found if not (each.is_loopback or each.is_link_local)]
