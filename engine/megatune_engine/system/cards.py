"""The rates of well-known GPUs, for planning on a machine other than this one."""

from dataclasses import dataclass

from megatune_engine.errors import ConfigError
from megatune_engine.system.rates import Rates


@dataclass(frozen=True)
class Card:
    name: str
    gigabytes: int
    rates: Rates
    unified_memory: bool = False


_PCIE_4, _PCIE_5 = 2.4e10, 4.8e10
# The H100's rates are measured, and the H200's are checked against recorded runs. The others' are their makers'
# peaks, less what such cards lose in practice.
CARDS = (
    Card("RTX 4090", 24, Rates(1.5e14, 0.9e12, _PCIE_4)),
    Card("RTX 3090", 24, Rates(6.5e13, 0.83e12, _PCIE_4)),
    Card("RTX 5090", 32, Rates(1.9e14, 1.5e12, _PCIE_5)),
    Card("L40S", 48, Rates(2.0e14, 0.7e12, _PCIE_4)),
    Card("RTX A6000", 48, Rates(1.15e14, 0.68e12, _PCIE_4)),
    Card("H100", 80, Rates(6.6e14, 3.0e12, _PCIE_5)),
    Card("A100", 80, Rates(2.5e14, 1.75e12, _PCIE_4)),
    Card("RTX PRO 6000", 96, Rates(3.6e14, 1.5e12, _PCIE_5)),
    Card("H200", 141, Rates(6.6e14, 4.2e12, _PCIE_5)),
    Card("B200", 180, Rates(1.4e15, 6.8e12, _PCIE_5)),
    Card("DGX Spark", 128, Rates(8e13, 0.23e12, 6e10), unified_memory=True),
)
TYPICAL_CPU = Rates(6e10, 1e10, 5e9)


def card_named(name: str) -> Card:
    """By its name or the end of it, in any case: `4090`, `rtx-4090`."""
    if found := [
        card for card in CARDS if _plain(name) in (_plain(card.name), _plain(card.name.split()[-1]))
    ]:
        return found[0]
    known = ", ".join(card.name for card in CARDS)
    raise ConfigError(
        f"There are no figures for a GPU named {name!r}. The known ones are {known}.", param="gpu"
    )


def card_of_size(gpu_bytes: int) -> Card:
    """The usual card with about this much memory."""
    separate = (card for card in CARDS if not card.unified_memory)
    return min(separate, key=lambda card: abs(card.gigabytes * 10**9 - gpu_bytes))


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
