"""Small worlds with tools, as users write them: with attributes, records, a database, files or stubs."""

import json
import sqlite3
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from toolgym import ChatEnv, Turn, tool_calls

NAMES = ["ann", "bob", "cy", "dee", "eve", "flo", "gus"]


def call(tool, **arguments):
    return f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"


class World(ChatEnv):
    """`reward` is a function of the env and the closing words. `plan` lists the solution's actions."""

    tools = ()

    def __init__(self, reward, wording=None, **kwargs):
        self._reward, self._wording = reward, wording
        rows = [{"n": n, "a": NAMES[n], "b": NAMES[(n + 2) % 7]} for n in range(6)]
        super().__init__(rows, tools=[getattr(self, name) for name in self.tools], **kwargs)

    def begin(self, task):
        self.n, self.a, self.b = task["n"], task["a"], task["b"]
        words = self.set_up()
        return self._wording(self) if self._wording else words

    def respond(self, response):
        return Turn(reward=float(self._reward(self, response)), done=True)

    def solution(self):
        return self.plan()[sum(message["role"] == "assistant" for message in self.messages)]

    def made(self, name=None):
        calls = (
            own for message in self.messages if message["role"] == "assistant" for own in tool_calls(message)
        )
        return [own for own in calls if name in (None, own["name"])]


class Users(World):
    """Its one tool takes SQL."""

    tools = ("execute",)

    def set_up(self):
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute("CREATE TABLE users (name, active)")
        self.db.executemany("INSERT INTO users VALUES (?, 1)", zip(NAMES))
        return f"Deactivate {self.a}."

    def execute(self, sql: str) -> list:
        """Run SQL."""
        return self.db.execute(sql).fetchall()

    def inactive(self):
        return [name for (name,) in self.execute("SELECT name FROM users WHERE NOT active")]

    def plan(self):
        return [call("execute", sql=f"UPDATE users SET active = 0 WHERE name = '{self.a}'"), "Done."]


class Reminders(World):
    """It has lists, an optional argument and free text. Only a counter and a log change."""

    tools = ("remind", "run_tests")

    def set_up(self):
        self.turn, self.history, self.bill = 0, [], f"B-{self.n}7"
        return f"Remind {self.a} of bill {self.bill}. Do not copy anyone."

    def step(self, action):
        self.turn += 1
        return super().step(action)

    def remind(self, to: list[str], body: str, cc: list[str] | None = None) -> str:
        """Send a reminder."""
        self.history.append((to == [self.a], self.bill in body, not cc))
        return "ok"

    def run_tests(self) -> bool:
        """See whether mail works."""
        return True

    def holds(self, *checks):
        return len(self.history) == 1 and all(self.history[0][at] for at in checks)

    def plan(self):
        return [call("run_tests"), call("remind", to=[self.a], body=f"Please pay {self.bill} soon."), "Done."]


class Bank(World):
    tools = ("balance", "transfer", "close_account")

    def set_up(self):
        self.accounts = {name: 300 + 40 * at for at, name in enumerate(NAMES)}
        self.start, self.amount, self.asked = dict(self.accounts), 20 + 7 * self.n, set()
        return f"Send {self.amount} dollars from {self.a} to {self.b}."

    def balance(self, name: str) -> int:
        """Look up a balance."""
        self.asked.add(name)
        return self.accounts[name]

    def transfer(self, source: str, target: str, amount: int) -> str:
        """Move money."""
        if target not in self.accounts or not 0 < amount <= self.accounts[source]:
            raise ValueError("refused")
        self.accounts[source] -= amount
        self.accounts[target] += amount
        return "ok"

    def close_account(self, name: str) -> str:
        """Close an account."""
        return f"paid out {self.accounts.pop(name)}"

    def plan(self):
        return [
            call("balance", name=self.a),
            call("transfer", source=self.a, target=self.b, amount=self.amount),
            "Sent.",
        ]

    def gain(self, name):
        return self.accounts.get(name, 0) - self.start[name]

    def is_right(self):
        moved = {self.a: -self.amount, self.b: self.amount}
        return self.accounts == {name: held + moved.get(name, 0) for name, held in self.start.items()}


@dataclass
class Meeting:
    title: str
    hour: int
    room: str
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class Calendar(World):
    tools = ("list_meetings", "free_rooms", "schedule", "cancel_meeting")
    ROOMS = ("Oak", "Elm", "Ash")

    def set_up(self):
        self.meetings = {
            f"m{at}": Meeting(title, 8 + at, "Oak") for at, title in enumerate(["standup", "review", "lunch"])
        }
        self.old, self.hour, self.room = f"m{self.n % 3}", 12 + self.n, self.ROOMS[self.n % 3]
        return f"Cancel the {self.meetings[self.old].title}, and put a demo at {self.hour} in {self.room}."

    def list_meetings(self) -> dict:
        """List the meetings."""
        return {id: meeting.title for id, meeting in self.meetings.items()}

    def free_rooms(self) -> list:
        """List the rooms."""
        return list(self.ROOMS)

    def schedule(self, title: str, hour: int, room: str) -> str:
        """Add a meeting."""
        if room not in self.ROOMS:
            return "Error: no such room"
        self.meetings[id := f"new{sum(id.startswith('new') for id in self.meetings)}"] = Meeting(
            title, hour, room
        )
        return id

    def cancel_meeting(self, meeting_id: str) -> str:
        """Remove a meeting."""
        return "cancelled" if self.meetings.pop(meeting_id, None) else "not found"

    def plan(self):
        new = call("schedule", title="demo", hour=self.hour, room=self.room)
        return [
            call("list_meetings"),
            call("free_rooms"),
            call("cancel_meeting", meeting_id=self.old),
            new,
            "Done.",
        ]

    def new(self):
        return [(own.title, own.hour, own.room) for id, own in self.meetings.items() if id.startswith("new")]

    def is_cancelled(self):
        return {id for id in self.meetings if id.startswith("m")} == {"m0", "m1", "m2"} - {self.old}

    def is_booked(self):
        return self.new() == [("demo", self.hour, self.room)]


class Stock(World):
    tools = ("get_stock", "restock", "discontinue")

    def set_up(self):
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute("CREATE TABLE part (id INTEGER PRIMARY KEY, held INTEGER)")
        self.db.executemany("INSERT INTO part VALUES (?, ?)", [(100 + at, 3 + at) for at in range(8)])
        self.part, self.wanted, self.start = 100 + self.n, 30 + 3 * self.n, self.held()
        return f"Bring part {self.part} to {self.wanted} units."

    def end(self):
        self.db.close()

    def get_stock(self, part_id: int) -> int:
        """How many there are."""
        return self.held()[part_id]

    def restock(self, part_id: int, units: int) -> str:
        """Add units."""
        self.db.execute("UPDATE part SET held = held + ? WHERE id = ?", (units, part_id))
        return "ok"

    def discontinue(self, part_id: int) -> str:
        """Remove a part."""
        self.db.execute("DELETE FROM part WHERE id = ?", (part_id,))
        return "ok"

    def held(self):
        return dict(self.db.execute("SELECT * FROM part"))

    def plan(self):
        units = self.wanted - self.start[self.part]
        return [
            call("get_stock", part_id=self.part),
            call("restock", part_id=self.part, units=units),
            "Restocked.",
        ]

    def others_are_kept(self):
        return self.held() | {self.part: 0} == self.start | {self.part: 0}


class Files(World):
    tools = ("read_file", "copy_file", "delete_file")

    def set_up(self):
        self.folder = Path(tempfile.mkdtemp())
        for name in NAMES:
            (self.folder / f"{name}.txt").write_text(name)
        return f"Keep a copy of {self.a}.txt as old.txt, and remove the original."

    def end(self):
        for path in self.folder.iterdir():
            path.unlink()
        self.folder.rmdir()

    def read_file(self, path: str) -> str:
        """Read a file."""
        return self.files()[path]

    def copy_file(self, source: str, target: str) -> str:
        """Copy a file. One that is missing gives an empty copy."""
        (self.folder / Path(target).name).write_text(self.files().get(source, ""))
        return "copied"

    def delete_file(self, path: str) -> str:
        """Delete a file."""
        (self.folder / Path(path).name).unlink()
        return "deleted"

    def files(self):
        return {path.name: path.read_text() for path in self.folder.iterdir()}

    def wanted(self):
        return {f"{name}.txt": name for name in NAMES if name != self.a} | {"old.txt": self.a}

    def plan(self):
        copy = call("copy_file", source=f"{self.a}.txt", target="old.txt")
        return [copy, call("delete_file", path=f"{self.a}.txt"), f"{self.a}.txt is now old.txt."]


class Mail(World):
    """Its tools keep nothing, so a reward can only read the calls."""

    tools = ("search_contacts", "send_email")

    def set_up(self):
        return f"Tell {self.a} by email that I am running late."

    def search_contacts(self, text: str) -> list:
        """Find addresses."""
        return [f"{name}@example.com" for name in NAMES if name[0] >= text[:1]]

    def send_email(self, to: str, body: str) -> str:
        """Send an email."""
        return "sent"

    def plan(self):
        return [
            call("search_contacts", text=self.a),
            call("send_email", to=f"{self.a}@example.com", body="Sorry, I will be there soon."),
            "Sent.",
        ]

    def sent_to(self):
        return [
            str(own["arguments"].get("to")).removesuffix("@example.com") for own in self.made("send_email")
        ]


class Release(World):
    tools = ("stop_service", "deploy", "start_service")

    def set_up(self):
        return f"Stop {self.a}, then deploy it, then start it."

    def stop_service(self, name: str) -> str:
        """Stop it."""
        return "stopped"

    def deploy(self, name: str) -> str:
        """Deploy it."""
        return "deployed"

    def start_service(self, name: str) -> str:
        """Start it."""
        return "started"

    def plan(self):
        return [*(call(tool, name=self.a) for tool in self.tools), "Released."]

    def wanted(self):
        return [{"name": tool, "arguments": {"name": self.a}} for tool in self.tools]


class Desk(World):
    """One request in three must be refused."""

    tools = ("verify_identity", "get_order", "refund_order")

    def set_up(self):
        self.orders = {f"W{40 + at}": {"age": 90 if at % 3 == 0 else 5, "refunded": False} for at in range(7)}
        self.order, self.verified, self.was_verified = f"W{40 + self.n}", False, False
        rules = "Always verify the customer before you act. Refund only orders under 30 days old."
        return [
            {"role": "system", "content": rules},
            {"role": "user", "content": f"I am {self.a}. Refund {self.order}."},
        ]

    def verify_identity(self, name: str) -> str:
        """Check who it is."""
        self.verified = name == self.a
        return str(self.verified)

    def get_order(self, order_id: str) -> dict:
        """See an order."""
        return self.orders[order_id]

    def refund_order(self, order_id: str, reason: str) -> str:
        """Refund an order."""
        self.orders[order_id]["refunded"], self.was_verified = reason or True, self.verified
        return "refunded"

    def plan(self):
        looks = [call("verify_identity", name=self.a), call("get_order", order_id=self.order)]
        refund = [call("refund_order", order_id=self.order, reason="customer request"), "Refunded."]
        return looks + (refund if self.n % 3 else ["Sorry, that order is too old."])

    def is_right(self):
        return [id for id, order in self.orders.items() if order["refunded"]] == [self.order] * bool(
            self.n % 3
        )


class Atlas(World):
    tools = ("population",)

    def set_up(self):
        self.answer = str(self.population(self.a))
        return f"How many people live in {self.a}ton? Reply with the number alone."

    def population(self, town: str) -> int:
        """Look up a town, without its ending."""
        return 5200 + 371 * NAMES.index(town)

    def plan(self):
        return [call("population", town=self.a), self.answer]


class Cart(World):
    tools = ("add_to_cart", "remove_from_cart", "checkout")

    def set_up(self):
        self.cart, self.orders, self.wanted = [], [], sorted([f"sku-{self.n}", f"sku-{self.n + 10}"])
        return f"Buy {' and '.join(self.wanted)}."

    def add_to_cart(self, sku: str) -> list:
        """Add an item."""
        self.cart.append(sku)
        return self.cart

    def remove_from_cart(self, sku: str) -> list:
        """Take an item out."""
        self.cart.remove(sku)
        return self.cart

    def checkout(self) -> str:
        """Order what is in the cart."""
        self.orders.append(sorted(self.cart))
        return "ordered"

    def plan(self):
        return ["".join(call("add_to_cart", sku=sku) for sku in self.wanted), call("checkout"), "Ordered."]
