"""What `gpu-fit` asks of a dry run. `src/dry_run/mod.rs` writes it."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    multiprocessors: int


@dataclass(frozen=True)
class Plan:
    card: Card
    outside_bytes: int
    """What the context and the libraries take of the card."""
    ranks: int
    seconds: float
    scratch: str
    """A folder for this run alone."""
    downloads: str
    """A folder that the runs of one search share."""
    outcome: str

    @staticmethod
    def parse(text: str) -> "Plan":
        fields = json.loads(text)
        card = fields.pop("card")
        return Plan(card=Card(**{**card, "capability": tuple(card["capability"])}), **fields)
