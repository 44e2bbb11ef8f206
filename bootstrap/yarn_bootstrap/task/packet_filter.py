"""Classic BPF programs that judge a packet by its source address."""

import ctypes
import functools
import ipaddress
import itertools
import socket
import struct
from collections.abc import Iterable, Sequence

from yarn_bootstrap.protocol.addresses import Network

Instruction = tuple[int, int, int, int]  # code, how far to jump if true and if false, and a constant

_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_BYTE, _LOAD_WORD, _AND, _SHIFT_RIGHT, _JUMP, _IF_EQUAL, _RETURN = 0x30, 0x20, 0x54, 0x74, 0x05, 0x15, 0x06
_IP_HEADER = -0x100000 & 0xFFFFFFFF  # SKF_NET_OFF
_SOURCE_V4, _SOURCE_V6 = _IP_HEADER + 12, _IP_HEADER + 8
_ALL = 0xFFFFFFFF
_BLOCK = 250  # a conditional jump reaches 255 instructions


@functools.cache
def may_drop() -> bool:
    """Newer kernels let only a privileged process filter a TCP socket. Anyone may divert."""
    try:
        with socket.socket() as trial:
            _attach(trial, _SO_ATTACH_FILTER, [(_RETURN, 0, 0, _ALL)])
    except PermissionError:
        return False
    return True


def drop_others(listener: socket.socket, networks: Iterable[Network]) -> None:
    """Packets from anywhere else vanish, if `may_drop`. This replaces a filter, but not on connections that exist."""
    if may_drop():
        _attach(listener, _SO_ATTACH_FILTER, _program(networks, _ALL, 0))


def divert_others(first: socket.socket, networks: Iterable[Network]) -> None:
    """On a shared port, `first` gets all connections from anywhere else, and the second listener the rest."""
    _attach(first, _SO_ATTACH_REUSEPORT_CBPF, _program(networks, 1, 0))


def _attach(target: socket.socket, option: int, program: Sequence[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    target.setsockopt(socket.SOL_SOCKET, option, struct.pack("HP", len(program), ctypes.addressof(code)))


def _program(networks: Iterable[Network], inside: int, outside: int) -> list[Instruction]:
    networks = list(networks)
    v4 = _version_4([each for each in networks if isinstance(each, ipaddress.IPv4Network)], inside)
    v6 = _version_6([each for each in networks if isinstance(each, ipaddress.IPv6Network)], inside)
    refuse = (_RETURN, 0, 0, outside)
    choose = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_SHIFT_RIGHT, 0, 0, 4), (_IF_EQUAL, 1, 0, 4), (_JUMP, 0, 0, len(v4) + 1)]
    return [*choose, *v4, refuse, *v6, refuse]


def _version_4(networks: list[ipaddress.IPv4Network], inside: int) -> list[Instruction]:
    """One instruction for each host, since a program may have only 4,096."""
    program: list[Instruction] = []
    by_size = sorted(ipaddress.collapse_addresses(networks), key=lambda each: each.prefixlen)
    for mask, group in itertools.groupby(by_size, lambda each: int(each.netmask)):
        program += [(_LOAD_WORD, 0, 0, _SOURCE_V4), (_AND, 0, 0, mask)]
        addresses = [int(each.network_address) for each in group]
        for block in (addresses[at : at + _BLOCK] for at in range(0, len(addresses), _BLOCK)):
            program += [(_IF_EQUAL, len(block) - place, 0, address) for place, address in enumerate(block)]
            program += [(_JUMP, 0, 0, 1), (_RETURN, 0, 0, inside)]
    return program


def _version_6(networks: list[ipaddress.IPv6Network], inside: int) -> list[Instruction]:
    program: list[Instruction] = []
    for network in ipaddress.collapse_addresses(networks):
        words, masks = (struct.unpack(">4I", each.packed) for each in (network.network_address, network.netmask))
        test = [(_RETURN, 0, 0, inside)]
        for place in range(4):  # put in front of one another, so that the last word, which differs most, comes first
            masked = [(_AND, 0, 0, masks[place])] * (masks[place] != _ALL)
            test = [(_LOAD_WORD, 0, 0, _SOURCE_V6 + 4 * place), *masked, (_IF_EQUAL, 0, len(test), words[place]), *test]
        program += test
    return program
