"""An order as a site's handlers get it, and what they give back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fedkin.sites.protocol.messages import OrderHead
from fedkin_pipelines.site_agent.approvals import Proposal
from fedkin_pipelines.site_agent.policy import Policy


@dataclass(frozen=True)
class ApprovedOrder:
    """An order of a study that the site has approved."""

    id: str
    head: OrderHead
    pack: bytes
    proposal: Proposal
    policy: Policy
    """The site's policy as it stands now."""
    audit_entry: dict[str, Any]
    """What the audit log will say of the order. A handler may add to it."""


class Answer(NamedTuple):
    """What leaves the site in reply to an order."""

    content: Any = None
    pack: bytes = b""
    nonce: str | None = None
    """The nonce of the vector that the site has stored for a secure sum, if there is one."""
