"""Generated texts with and without personal data. The templates are model-labelled.

In a template, `#` is any digit, `N` a digit from 2 to 9 and `H` a hex digit, inside `<...>`.
`L` ends a card number with its check digit.
"""

import random
import re

WELL_FORMED = {
    "ssn": [
        "<4#N-#N-###N>",
        "<1#N #N ###N>",
        "SSN <2#N#N###N>",
        "Soc. Sec. No. <2#N-#N-###N>",
        "my social security card says <2#N#N###N>",
        "taxpayer identification number <2#N#N###N>",
        "<3#N - #N - ###N>",
        "social security no. <5#N.#N.###N>",
    ],
    "credit_card": [
        "<4##############L>",
        "<4### #### #### ###L>",
        "<53##-####-####-###L>",
        "<2400 #### #### ###L>",
        "<37## ###### ####L>",
        "<34############L>",
        "<6011###########L>",
        "<3540###########L>",
        "<36## ###### ###L>",
        "<62################L>",
        "<4### #### #### ###L> 12/29 <###>",
        "card <50#########L>",
    ],
    "email": [
        "ada<##>@example.com",
        "first.last+tag<#>@mail.example.co.uk",
        "O'Neil_<##>@EXAMPLE.ORG",
        "zoë<#>@bücher.example",
        "_ada<##>@example.com_",
        "mailto:<####>@163.example",
    ],
    "phone": [
        "(<N##>) <N##-####>",
        "<N##-N##-####>",
        "<N##.N##.####>",
        "<N## N## ####>",
        "1-<N##-N##-####> x<##>",
        "+1<N##N######>",
        "+1 (<N##>) <N##-####>",
        "+44 20 <7### ####>",
        "+44 (0)20 <7### ####>",
        "+49 30 <N#######>",
        "+33 6 <## ## ## ##>",
        "+33.6.<##.##.##.##>",
        "+91 <9#### #####>",
        "+81-3-<N###-####>",
        "+55 11 <9####-####>",
        "020 <7### ####>",
        "07<### ######>",
        "06 <## ## ## ##>",
        "(02) <9### ####>",
        "phone <N##N######>",
        "Tel.: 0<N#> / <N## ## ##>",
        "WhatsApp <N#########>",
        "home:020 <7### ####>",
        "Telefonnummer 030<N#######>",
        "Teléfono de contacto: 6<########>",
        "тел. 89<#########>",
        "电话13<#########>",
        "call me on <N## ####>",
    ],
    "ip_address": [
        "<N#.1##.N#.N>",
        "192.168.<N.N#>",
        "ssh -v <N#.1##.N#.N>",
        "from 2<#.1#.N#.N#> port 22",
        "10.0.<#.N>:8080",
        "2001:db8:<HHHH>::<HHH>",
        "2a02:<HHHH:HHHH:HHHH:HHHH:HHHH:HHHH:HHHH>",
        "fe80::<HHHH:HHHH>",
    ],
}
SETTINGS = ["{}", "Please use {} from now on.", "Details:\n{}\nThanks", '{{"note": "{}"}}', "({})"]

CLEAN = [
    "order <###-#######-#######>",
    "Order no. <4##############L> has shipped",
    '{"transaction_id": "<51#############L>"}',
    "PO <N##-N##-####> approved",
    "part number <1#N-#N-###N>",
    "RMA-<N##-N##-####>",
    "IMEI <35############L>",
    "DE<## 4### #### #### ###L ##>",
    "tracking <94## #### #### #### #### ##>",
    "EAN <4###########L>",
    "since <17########> until <17###########>",
    "the call ended at <17########>",
    "2026-03-<1#> <1#>:<3#>:<2#>.<######> +0100",
    "<0N>.<0N>.2026 <1#>:30",
    "backup-2026<0N1#-1#3#2#>.tar.gz",
    "<########-####-4###-8###-###########L>",
    "card issued in batch <########-HHHH-4###-8###-###########L>",
    "sha256:<HHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHHH>",
    "total <N ### ### ###.##> EUR",
    "$<N##,###,###.##> (+<N#.######>)",
    "ratio 0.<4##############L>",
    "version <N#.#.N#.N>",
    "Mozilla/5.0 Chrome/1<N#>.0.0.0 Safari/537.36",
    "opencv-python==4.<N.#.N#>",
    "libexample <N.#.N#.N> fixes the crash",
    "x = y + <44##########>",
    "OID 1.3.6.1.4.1.<N####>",
    "listen on 127.0.0.1:<N###>, mask 255.255.255.0",
    "sizes <N## N## #### N### ###>",
    "icon@2x.png, tool@<N.#.#>-beta.next",
    "git@example.com:team/repo<#>.git",
    "postgres://app@db<#>.example.com/orders",
    "std::vector v; a[2000::<N>]; <HH:HH:HH:HH:HH:HH:HH:HH>",
    "social media reach grew to <4#N#N###N> views",
    '{"confirmation_code": "<N##-N##-####>"}',
    "mobile app downloads rose to <N######>",
    '{"phone_number_id": "<1##############>"}',
    "ZIP <0####-####>, ISBN 0-<###-#####-#>",
    "<HHHHHHHH-HHHH-4HHH-8HHH-HHHHHHHH>4cc4,<17##########L>",
    "Rechnungsnummer <0N##-######>",
    "we reached <N ### ###> subscribers",
    "systemctl start backup@daily.timer",
    "setup_<N#.N.#.1##>.exe",
    "pip install sk-learn-compatible-estimators-<####> task-<HHHHHHHHHHHHHHHHHHHHHHHH>",
]

_ALPHABETS = {"#": "0123456789", "N": "23456789", "H": "0123456789abcdef"}


def fill(template: str, rng: random.Random) -> str:
    """One random instance of a template."""

    def expand(match: re.Match[str]) -> str:
        text = ""
        for char in match[1]:
            text += _check_digit(text) if char == "L" else rng.choice(_ALPHABETS.get(char, char))
        return text

    return re.sub(r"<([^<>]+)>", expand, template)


def _check_digit(text: str) -> str:
    digits = [int(char) for char in reversed(text) if char.isdigit()]
    doubled = sum(sum(divmod(2 * digit, 10)) for digit in digits[::2])
    return str(-(doubled + sum(digits[1::2])) % 10)


def well_formed(*, seed: int, each: int) -> list[tuple[str, str]]:
    """Texts with the category that each holds."""
    rng = random.Random(seed)
    return [
        (rng.choice(SETTINGS).format(fill(template, rng)), category)
        for category, templates in WELL_FORMED.items()
        for template in templates
        for _ in range(each)
    ]


def clean(*, seed: int, each: int) -> list[str]:
    """Texts that look like personal data and are not."""
    rng = random.Random(seed)
    return [fill(template, rng) for template in CLEAN for _ in range(each)]
