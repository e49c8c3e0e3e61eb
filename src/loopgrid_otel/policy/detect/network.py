"""Email addresses and IP addresses."""

import ipaddress
import re

from loopgrid_otel.policy.detect.context import Topic, context_of, preceding
from loopgrid_otel.policy.detect.detector import Detector

# Starting at the "@" keeps a long run of letters from being read once for each of them.
_EMAIL = re.compile(
    r"""@(?:(?<=\w@)|(?<=\w["'+-]@))(?<!\\[nrt]@)"""
    r"((?:[\w-]{1,63}+\.){1,8})(xn--[a-z0-9-]{2,59}+|[A-Za-z]{2,24}+|[^\W\d_]{2,24}+)"
    r"(?![0-9]|_\w|(?<!\.com|\.org|\.net|\.edu|\.gov)(?<!\.io|\.ai|\.co|\.uk|\.de|\.fr)"
    r"(?:\.[A-Za-z]{1,24})?\()"  # Not "w@x.transpose()".
)
_FILE_TYPES = """png jpg jpeg gif svg webp avif heic ico pdf js mjs css json yaml yml txt html tgz
    service socket timer"""
_NOT_DOMAINS = frozenset(_FILE_TYPES.split())
_PINNED_VERSION = re.compile(r"v?[0-9]+\.(?:[0-9]+|x)\b|[0-9]x\.|self\.")
_LOGIN = re.compile(r"(?:://[^\s/?#@&=]*|\bgit|\b(?:ssh|scp|sftp|rsync) (?:-\S+ (?:\S+ )?)*\w+)$")

_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = re.compile(
    rf"(?<![A-Za-z0-9])(?<![0-9]\.){_OCTET}\.{_OCTET}\.{_OCTET}\.{_OCTET}(?![A-Za-z0-9]|\.[0-9])"
)
# Global and local addresses only, which leaves out slices, scope operators and MAC addresses.
_IPV6 = re.compile(
    r"(?<![A-Za-z0-9])(?<![0-9A-Fa-f]{4}:)(?:[23][0-9A-Fa-f]|[fF][c-eC-E])[0-9A-Fa-f]{2}"
    r"(?::{1,2}[0-9A-Fa-f]{1,4}){1,7}+(?:::)?(?![A-Za-z0-9]|:[0-9A-Fa-f]{2}:)"
)
_SLICE = re.compile(r"[0-9]+::[0-9]+")
_VERSION_MARK = re.compile(r"(?:[=~<>]=|\^|[A-Za-z]-|\b[A-Z][A-Za-z]+/)$")
_PORT_OR_MASK = re.compile(r"(?:[:/]| port )[0-9]")
_INSTALLER = re.compile(r"\.(?:exe|msi|dmg|deb|rpm|jar|nupkg)\b")
_LEAF_END = re.compile(r"\x1e|\Z")


def _is_email(match: re.Match[str]) -> bool:
    """Not `logo@2x.png`, `pkg@1.0.0-rc.final` or the login in a URL."""
    return (
        match[2].lower() not in _NOT_DOMAINS
        and not _PINNED_VERSION.match(match[1])
        and not _LOGIN.search(preceding(match.string, match.start()))
    )


def _is_ipv4(match: re.Match[str]) -> bool:
    """An address that can identify someone: not loopback, `0.0.0.0` or a netmask."""
    if match[1] in ("0", "127", "255"):
        return False
    context = context_of(match)
    if context.labels(Topic.NETWORK) or _PORT_OR_MASK.match(match.string, match.end()):
        return True
    if context.labels(Topic.VERSION) or _INSTALLER.match(match.string, match.end()):
        return False
    before = preceding(match.string, match.start())
    octets = [int(octet) for octet in match.groups()]
    low = max(octets[:2]) < 32 and max(octets[2:]) < 100
    if (low or octets[1] == 0) and (context.topic is Topic.VERSION or _VERSION_MARK.search(before)):
        return False
    if not low or octets[0] == 10 or len(set(octets)) == 1 or context.topic is Topic.NETWORK:
        return True
    # Four low numbers in a sentence are far more often a version than an address.
    return (not before or before.endswith(": ")) and bool(
        _LEAF_END.match(match.string, match.end())
    )


def _is_ipv6(match: re.Match[str]) -> bool:
    try:
        ipaddress.IPv6Address(match[0])
    except ValueError:
        return False
    return not _SLICE.fullmatch(match[0])


EMAIL = (Detector(r"[^\s]@[^\s@]+\.[^\s0-9]", _EMAIL, _is_email),)
IP_ADDRESS = (
    Detector(r"[0-9]\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]", _IPV4, _is_ipv4),
    Detector(r"[23fF][0-9A-Fa-f]{3}:[0-9A-Fa-f]{0,4}:", _IPV6, _is_ipv6),
)
