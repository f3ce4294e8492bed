from dataclasses import dataclass
from typing import Literal


@dataclass
class Finding:
    """One confirmed fault.

    Attributes:
        path: Relative to the repository.
        problem: What goes wrong, and when.
    """

    path: str
    line: int
    severity: Literal["low", "medium", "high"]
    problem: str


@dataclass
class Review:
    summary: str
    findings: list[Finding]
