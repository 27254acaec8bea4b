"""What a diagnosis says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["problem", "note"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing seen, where, and what to do about it. `flags` is the change advised, if any."""

    rule: str
    severity: Severity
    where: str
    message: str
    evidence: Mapping[str, Any] = field(default_factory=dict)
    flags: Mapping[str, bool | int | float | str] = field(default_factory=dict)

    @classmethod
    def note(cls, rule: str, where: str, message: str, /, **evidence: Any) -> "Finding":
        return cls(rule=rule, severity="note", where=where, message=message, evidence=evidence)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "evidence": dict(self.evidence), "flags": dict(self.flags)}


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Findings about one input. `details` holds the further JSON keys of its subject."""

    findings: tuple[Finding, ...]
    conclusive: bool = True
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> Literal["ok", "problems", "inconclusive"]:
        if any(finding.severity == "problem" for finding in self.findings):
            return "problems"
        return "ok" if self.conclusive else "inconclusive"

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {"version": 1, "status": self.status, "findings": findings, **self.details}
