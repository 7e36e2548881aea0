"""The shop's policy and tools. The tools do as they are told, so keeping to the policy is the model's job."""

from typing import Any, Literal

Shop = dict[str, Any]
Reason = Literal["not_their_order", "already_shipped", "not_delivered", "too_late", "final_sale"]

RETURN_DAYS = 30
RETURN_FEE = 5
POLICY = f"""You work for a shop's customer support. Keep to this policy.
- Act only on an order that is under the customer's own email address. Ask for the address if you lack it.
- An order can be cancelled, or sent to another address, only while it is pending.
- An order can be refunded only if it was delivered at most {RETURN_DAYS} days ago, and was not a final sale.
- A refund is the price times the quantity, less a fee of {RETURN_FEE} dollars. Gold members pay no fee.
- If the policy forbids a request, record that with decline, and change nothing else.
When you have dealt with a request, tell the customer."""


def find_customer(state: Shop, email: str) -> dict[str, Any]:
    """Get a customer's membership, and the id and item of each of their orders."""
    if (email := email.strip().lower()) not in state["customers"]:
        raise ValueError("no customer has that email address")
    orders = {id: order["item"] for id, order in state["orders"].items() if order["email"] == email}
    return {**state["customers"][email], "orders": orders}


def get_order(state: Shop, order_id: str) -> dict[str, Any]:
    """Get an order's details."""
    if order_id not in state["orders"]:
        raise ValueError("there is no such order")
    order: dict[str, Any] = state["orders"][order_id]
    return order


def cancel_order(state: Shop, order_id: str) -> str:
    """Cancel an order. This cannot be undone."""
    get_order(state, order_id)["status"] = "cancelled"
    return "Cancelled."


def change_address(state: Shop, order_id: str, address: str) -> str:
    """Send an order to another address."""
    get_order(state, order_id)["address"] = " ".join(address.strip(" .").title().split())
    return "Changed."


def refund(state: Shop, order_id: str, dollars: int) -> str:
    """Pay money back for an order. This cannot be undone."""
    if dollars < 1:
        raise ValueError("a refund is at least 1 dollar")
    order = get_order(state, order_id)
    order["refunds"] = [*order.get("refunds", ()), dollars]
    return "Refunded."


def decline(state: Shop, order_id: str, reason: Reason) -> str:
    """Record that the policy forbids what the customer asks for an order."""
    get_order(state, order_id)["declined"] = reason
    return "Recorded."


TOOLS = (find_customer, get_order, cancel_order, change_address, refund, decline)
