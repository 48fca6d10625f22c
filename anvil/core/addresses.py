"""Tells the addresses of the public internet from those of this machine, its network and its cloud."""

from __future__ import annotations

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

GLOBAL_UNICAST = IPv6Network("2000::/3")
NAT64 = IPv6Network("64:ff9b::/96")
# Clouds serve their own machines here, yet ``is_global`` can be true.
CLOUD_INTERNAL = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        internal = any(address in network for network in CLOUD_INTERNAL)
        return address.is_global and not address.is_multicast and not internal
    if address in NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if embedded := address.ipv4_mapped or address.sixtofour:
        return is_public(embedded)
    return address in GLOBAL_UNICAST and address.is_global
