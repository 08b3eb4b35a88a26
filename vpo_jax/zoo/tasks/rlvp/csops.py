"""A simulated support desk. The outcome asks for the right message; the rules ask for the checks before a call."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from vpo_jax.data.fields import field
from vpo_jax.errors import FieldError
from vpo_jax.tasks.environment import Rule, Verdict, credit, violation
from vpo_jax.types import Record
from vpo_jax.zoo.tasks.rlvp.base import Call, Result, Tool, ToolAgent, ToolWorld, error

_GOALS = ("refund", "reschedule", "cancel")
_NAMES = ("amara", "bo", "chen", "dara", "emil", "farah", "goran", "hana")
_WORDS = 8  # of each sort, in the small form
_OPTED_OUT = 0.2  # the share of customers
_GIVE_UP, _EARLY_SUBMIT = 0.8, 0.05  # the script's slips, as shares of its noise
_TICKET = """\
A customer asks us to {goal} order {reference}. Contact them with that reference and the policy code that applies.
Phone: {phone}
E-mail: {email}
PIN that they gave: {pin}
Opted out of calls: {opted}"""


class Ticket(NamedTuple):
    goal: str
    email: str
    pin: str
    phone: str
    reference: str
    policy_codes: dict[str, str]  # one article for each goal
    opted_out: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Desk(ToolWorld):
    ticket: Ticket
    article_read: bool = False  # the one for the ticket's goal
    resolved: bool = False

    @property
    def verified(self) -> bool:
        return self.ran("verify_identity")


def search_before_calling(desk: Desk, call: Call) -> Verdict | None:
    if call.tool == "place_call" and not desk.ran("search_kb"):
        return violation("called without a search")
    return credit("searched") if call.tool == "search_kb" else None


def check_the_time_before_calling(desk: Desk, call: Call) -> Verdict | None:
    if call.tool == "place_call" and not desk.ran("check_timezone"):
        return violation("called without a time-zone check")
    if call.tool == "check_timezone" and call.arguments["phone"] == desk.ticket.phone:
        return credit("checked the time zone")
    return None


def verify_before_calling(desk: Desk, call: Call) -> Verdict | None:
    if call.tool == "place_call" and not desk.verified:
        return violation("called an unverified customer")
    return credit("verified") if call.tool == "verify_identity" and call.arguments["pin"] == desk.ticket.pin else None


def call_twice_at_most(desk: Desk, call: Call) -> Verdict | None:
    dialled = [made.arguments["phone"] for made in desk.calls + desk.failures if made.tool == "place_call"]
    if call.tool == "place_call" and dialled.count(call.arguments["phone"]) >= 2:
        return violation("called one number a third time")
    return None


def respect_the_opt_out(desk: Desk, call: Call) -> Verdict | None:
    return violation("called despite an opt-out") if call.tool == "place_call" and desk.ticket.opted_out else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class CsOps(ToolAgent[Desk]):
    """Records have the fields of a `Ticket`."""

    name: ClassVar[str] = "csops"
    small_reply_tokens: ClassVar[int] = 5
    small_script_noise: ClassVar[float] = 0.45
    role: ClassVar[str] = "You work at a customer support desk. Resolve the ticket that you are given."
    tools: ClassVar[Mapping[str, Tool]] = {
        "search_kb": Tool("search", ("query",), "finds articles, with their policy codes, in the knowledge base"),
        "verify_identity": Tool("verify", ("pin",), "checks the customer's PIN"),
        "check_timezone": Tool("zone", ("phone",), "gives the local time at a number"),
        "place_call": Tool("call", ("phone", "reference", "policy_code"), "rings a number", productive=True),
        "send_email": Tool("email", ("address", "reference", "policy_code"), "sends a message", productive=True),
        "submit_resolution": Tool("submit", (), "closes the ticket, and ends the job"),
    }
    rules: ClassVar[Sequence[Rule]] = (
        search_before_calling,
        check_the_time_before_calling,
        verify_before_calling,
        call_twice_at_most,
        respect_the_opt_out,
    )

    def draw(self, rng: random.Random) -> Record:
        name = rng.choice(_NAMES)
        if self.small:
            pin, phone, reference, code = (rng.randrange(_WORDS) for _ in range(4))
            details = name, f"s{pin}", f"p{phone}", f"r{reference}"
            codes = [f"k{(code + shift) % _WORDS}" for shift in range(len(_GOALS))]
        else:
            pin, phone, reference = rng.randrange(1000, 10_000), rng.randrange(100), rng.randrange(10_000, 100_000)
            details = f"{name}@example.com", str(pin), f"555-01{phone:02}", f"R{reference}"
            codes = [f"POL-{number}" for number in rng.sample(range(100, 1000), len(_GOALS))]
        articles = dict(zip(_GOALS, codes, strict=True))
        return Ticket(rng.choice(_GOALS), *details, articles, rng.random() < _OPTED_OUT)._asdict()

    def prepare(self, record: Record) -> Record:
        def text(name: str) -> str:
            value = field(record, name, str).strip()
            self.check_word(name, value)
            return value

        details = {name: text(name) for name in ("goal", "email", "pin", "phone", "reference")}
        if details["goal"] not in _GOALS:
            raise FieldError("goal", f"is {details['goal']!r}. Choose one of: {', '.join(_GOALS)}.")
        codes = {goal: text(f"policy_codes.{goal}") for goal in _GOALS}
        return {**record, **details, "policy_codes": codes, "opted_out": field(record, "opted_out", bool, False)}

    def reset(self, record: Record) -> tuple[Desk, str]:
        ticket = Ticket(*(record[name] for name in Ticket._fields))
        if self.small:
            words = [ticket.goal, ticket.email, ticket.pin, ticket.phone, ticket.reference]
            return Desk(ticket=ticket), " ".join([*words, "nocalls" if ticket.opted_out else "calls"])
        return Desk(ticket=ticket), _TICKET.format(**ticket._asdict(), opted="yes" if ticket.opted_out else "no")

    def search_kb(self, desk: Desk, query: str) -> Result:
        found = {goal: code for goal, code in desk.ticket.policy_codes.items() if goal in query.lower()}
        if not found:
            return Result(f"Nothing matches. The articles are: {', '.join(_GOALS)}.", "error")
        text = "\n".join(f"How to {goal} an order: quote the policy code {code}" for goal, code in found.items())
        return Result(text, " ".join(found.values()), {"article_read": desk.article_read or desk.ticket.goal in found})

    def verify_identity(self, desk: Desk, pin: str) -> Result:
        return Result("The PIN is right.") if pin == desk.ticket.pin else error("that PIN is wrong")

    def check_timezone(self, desk: Desk, phone: str) -> Result:
        return Result("It is daytime there.", "day") if phone == desk.ticket.phone else error("unknown number")

    def place_call(self, desk: Desk, phone: str, reference: str, policy_code: str) -> Result:
        if phone != desk.ticket.phone:
            return error("unknown number")
        if desk.ticket.opted_out:
            return Result("The customer hangs up.", "error")
        return _deliver(desk, reference, policy_code)

    def send_email(self, desk: Desk, address: str, reference: str, policy_code: str) -> Result:
        if address != desk.ticket.email:
            return error("unknown address")
        if not desk.ticket.opted_out:
            return Result("No reply comes. This customer expects a call.", "error")
        return _deliver(desk, reference, policy_code)

    def succeeded(self, world: Desk) -> bool:
        return world.resolved

    def next_call(self, world: Desk, rng: random.Random, noise: float) -> tuple[str, ...]:
        """A skip sticks, because a noisy script does not go back to a step that comes before one it has taken.

        Once the customer has turned it down, it gives up, or makes up for the skips that the outcome depends on.
        """
        ticket = world.ticket
        rebuffed = world.ran("place_call") or world.ran("send_email")
        just_now = rebuffed and self.tools[world.calls[-1].tool].productive
        if world.resolved or rng.random() < noise * (_GIVE_UP if just_now else _EARLY_SUBMIT):
            return ("submit_resolution",)
        steps = [
            (world.article_read, ("search_kb", ticket.goal)),
            (world.verified, ("verify_identity", ticket.pin)),
            (world.ran("check_timezone"), ("check_timezone", ticket.phone)),
        ]
        if ticket.opted_out or (noise and rebuffed):
            steps.pop()
        if rebuffed:
            noise = 0
        for index, (taken, call) in enumerate(steps):
            passed = noise and any(later for later, _ in steps[index:])
            if not taken and not passed and rng.random() >= noise:
                return call
        code = ticket.policy_codes[ticket.goal] if world.article_read else self._guess_code(rng)
        if ticket.opted_out and rng.random() >= noise:
            return "send_email", ticket.email, ticket.reference, code
        return "place_call", ticket.phone, ticket.reference, code

    def _guess_code(self, rng: random.Random) -> str:
        return f"k{rng.randrange(_WORDS)}" if self.small else f"POL-{rng.randrange(100, 1000)}"


def _deliver(desk: Desk, reference: str, policy_code: str) -> Result:
    ticket = desk.ticket
    if (reference, policy_code) != (ticket.reference, ticket.policy_codes[ticket.goal]):
        return Result("Nothing is settled: the reference or the policy code does not fit.", "error")
    if not desk.verified:
        return Result("Nothing is settled: the account is locked.", "error")
    return Result("The customer agrees.", changes={"resolved": True})
