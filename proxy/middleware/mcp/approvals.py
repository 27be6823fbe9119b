"""Calls that wait for the client's approval.

The store holds the call, so an approval applies to exactly what was shown, for the caller who saw
it, on the same server. Taking the record is what lets it run, so it runs once. A copy stays, with
the answer, so that the same answer again gets the result.
"""

import hashlib
import secrets
from typing import NamedTuple

import msgspec

from proxy import Approval, ApprovalNeeded, Call, InvalidRequest, Request, Unavailable
from proxy.mcp import Offered, Toolset
from proxy.middleware.mcp.dispatcher import Ticket
from proxy.store import Store


class _Record(msgspec.Struct):
    server: str
    tool: str
    """A digest of the tool's own name and its server's address."""
    call: Call
    approved: bool | None = None
    """Set in the copy."""


class Answered(NamedTuple):
    approval: Approval
    ticket: Ticket
    first: bool
    """False if another request has acted on this answer, or is doing so."""


async def ask(store: Store, request: Request, ticket: Ticket) -> ApprovalNeeded:
    assert ticket.offer is not None
    approval_id = f"mcpr_{secrets.token_hex(16)}"
    record = _Record(ticket.server, _identity(ticket.offer), ticket.call)
    await store.put(request.caller.id, "approval", approval_id, msgspec.json.encode(record))
    return ApprovalNeeded(approval_id, ticket.server, ticket.call)


async def redeem(store: Store, request: Request, toolset: Toolset) -> list[Answered]:
    """Every answer is checked before any is used up, so that a refused request can be mended."""
    caller, approvals = request.caller.id, request.mcp.approvals
    if len({approval.id for approval in approvals}) < len(approvals):
        raise InvalidRequest("An approval request is answered twice.", param="items")
    checked = []
    for approval in approvals:
        stored = await store.get(caller, "approval", approval.id)
        if (stored := stored or await store.get(caller, "answer", approval.id)) is None:
            raise _unknown(approval, "is unknown, expired or already answered")
        record = msgspec.json.decode(stored, type=_Record)
        if record.approved not in (None, approval.approved):
            raise _unknown(approval, f"was already {'approved' if record.approved else 'declined'}")
        offer = _find(record, toolset) if approval.approved and record.approved is None else None
        checked.append((approval, record, Ticket(record.call, record.server, offer, approval.id)))
    for approval, record, _ in checked:
        if record.approved is None:
            copy = msgspec.structs.replace(record, approved=approval.approved)
            await store.put(caller, "answer", approval.id, msgspec.json.encode(copy))
    answered = []
    for approval, record, ticket in checked:
        taken = record.approved is None and await store.take(caller, "approval", approval.id)
        answered.append(Answered(approval, ticket, bool(taken)))
    return answered


def _find(record: _Record, toolset: Toolset) -> Offered:
    for offer in toolset.offered.values():
        if offer.server.label == record.server and _identity(offer) == record.tool:
            return offer
    if any(each.server == record.server and each.error for each in toolset.listings):
        raise Unavailable(f"The MCP server {record.server} is unavailable. The approval is kept.")
    raise InvalidRequest(
        f"The approved tool {record.call.name} of the MCP server {record.server} is not on offer. "
        "Send the same mcp tool as in the request that asked for approval.",
        param="tools",
    )


def _identity(offer: Offered) -> str:
    return hashlib.sha256(msgspec.json.encode([offer.name, offer.server.settings.url])).hexdigest()


def _unknown(approval: Approval, why: str) -> InvalidRequest:
    return InvalidRequest(
        f"The approval request {approval.id[:100]!r} {why}.",
        param="items",
        code="unknown_approval",
    )
