"""Which addresses a flow may connect to."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

# All of IPv6's public space. Outside it are the loopback, local and multicast ranges, and old forms that wrap IPv4.
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Not public, whatever this version of Python says: protocols' own ranges, the tunnels Teredo and 6to4, which can
# lead to any IPv4 address, and the address at which Azure serves its machines.
_SPECIAL = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "168.63.129.16/32")))


class AddressGuard:
    def __init__(self, allow_networks: Iterable[str]) -> None:
        self._allowed = tuple(map(ip_network, allow_networks))

    def permits(self, text: str) -> bool:
        address = ip_address(text)
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return any(address in network for network in self._allowed) or _is_public(address)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if address in _NAT64:
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in each for each in _SPECIAL)
