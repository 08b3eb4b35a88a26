import itertools
import re
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import pytest

from vpo_jax.errors import UserError
from vpo_jax.zoo.tasks.vprm.protocol import Protocol, Rule, Step, unmatched
from vpo_jax.zoo.tasks.vprm.protocol_file import built_in_protocols, read_protocol

ROOT = Path(__file__).parents[4]
EXAMPLE = ROOT / "examples" / "refund.toml"
PROTOCOLS = {protocol.name: protocol for protocol in (*built_in_protocols(), read_protocol(EXAMPLE))}
Y, N, NI = "yes", "no", "no_information"
LOW, SOME, HIGH = RISKS = "low", "moderate", "high"


def sequence(report, method, predictability, imbalance):
    if report == "not_reported":
        return SOME
    if method == "non_random":
        return HIGH
    return SOME if predictability == "predictable" else HIGH if imbalance == "likely" else LOW


def randomisation(random, concealed, gap):
    if concealed == Y:
        return LOW if random != N and gap != Y else SOME
    return SOME if concealed == NI and gap != Y else HIGH


def deviations(participants, carers, caused, affect, balanced, analysis, impact):
    if participants == carers == N or caused == N:
        first = LOW
    else:
        first = SOME if caused == NI or affect == N or balanced == Y else HIGH
    second = LOW if analysis == Y else SOME if impact == N else HIGH
    return max(first, second, key=RISKS.index)


def missing_data(complete, unbiased, could, likely):
    if complete != Y and unbiased != Y and could != N:
        return SOME if likely == N else HIGH
    return LOW


def measurement(unsuitable, differs, aware, could, likely):
    if Y in (unsuitable, differs):
        return HIGH
    if N in (aware, could):
        return {N: LOW, NI: SOME}[differs]
    return SOME if likely == N else HIGH


def reporting(plan, *picked):
    return HIGH if Y in picked else LOW if (plan, *picked) == (Y, N, N) else SOME


def refund(condition, timing, receipt):
    if condition != "faulty" and timing == "late":
        return "refuse"
    return "refund" if condition == "faulty" or (condition, receipt) == ("unused", "shown") else "voucher"


TREES = {
    "A": (sequence, 16),
    "rob2_1": (randomisation, 27),
    "rob2_2": (deviations, 2187),
    "rob2_3": (missing_data, 81),
    "rob2_4": (measurement, 243),
    "rob2_5": (reporting, 27),
    "refund": (refund, 12),
}


def every_case(protocol):
    return list(itertools.product(*(step.labels for step in protocol.steps)))


@pytest.mark.parametrize("name", TREES)
def test_a_tree_agrees_with_plain_code_on_every_case(name):
    (expected, count), cases = TREES[name], every_case(PROTOCOLS[name])
    assert len(cases) == count
    assert [PROTOCOLS[name].decide(case) for case in cases] == [expected(*case) for case in cases]


def test_the_other_domains_have_steps_and_no_tree():
    sizes = {name: [len(step.labels) for step in x.steps] for name, x in PROTOCOLS.items() if name not in TREES}
    assert sizes == dict.fromkeys("BDGHI", [2, 2, 2]) | {"C": [2, 4, 2], "E": [3, 3, 2, 2], "F": [2, 3, 2, 3]}  # noqa: RUF024
    assert {PROTOCOLS[name].decide(case) for name in sizes for case in every_case(PROTOCOLS[name])} == {None}


_WHEN = st.dictionaries(st.integers(0, 2), st.frozensets(st.sampled_from("abc"), min_size=1))


@hypothesis.given(st.lists(st.builds(Rule, _WHEN, st.sampled_from("xy")), max_size=7), st.data())
def test_reasoning_on_sets_equals_listing_the_cases(rules, data):
    steps = tuple(Step(name, "", ("a", "b", "c"), {}) for name in "pqr")
    common = {"name": "n", "question": "", "answer_key": "k", "verdicts": ("x", "y"), "aliases": {}, "steps": steps}
    protocol = Protocol(**common, rules=(*rules, Rule({}, "x")))
    first = {
        case: next(i for i, rule in enumerate(protocol.rules) if all(case[s] in x for s, x in rule.when.items()))
        for case in every_case(protocol)
    }
    assert {i for i in range(len(rules) + 1) if protocol.reaches(i, protocol.cases())} == set(first.values())
    if found := unmatched(protocol.cases(), rules):
        assert {first[case] for case in itertools.product(*found.values())} == {len(rules)}
    known = data.draw(st.tuples(*[st.sampled_from(["a", "b", "c", None])] * 3))
    fits = [case for case in first if all(x in (None, y) for x, y in zip(known, case, strict=True))]
    verdicts = {protocol.rules[first[case]].verdict for case in fits}
    assert protocol.decide(known) == (verdicts.pop() if len(verdicts) == 1 else None)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("format = 1", "format = 2", "format", "'format' is 2"),
        ("format = 1", "format = ", "format", "not valid TOML"),
        ("verdicts =", "verdict =", "verdict =", "Did you mean 'verdicts'"),
        ('"voucher", "refuse"]', '"Refund"]', "verdicts", "all different"),
        ('name = "Timing"', 'name = "condition"', '[[steps]]\nname = "condition"', "step 2.*as in an earlier step"),
        ('"in_time", "late"]', '"in time", "late"]', '[[steps]]\nname = "Timing"', "'labels' holds 'in time'"),
        ("wording.late", "wording.lat", '[[steps]]\nname = "Timing"', "Unknown label 'lat'"),
        ("wording.late", "# ", '[[steps]]\nname = "Timing"', "lacks the label 'late'"),
        ('Condition = "faulty"', 'Condition = "broken"', "[[rules]]", "when.Condition.*Unknown label 'broken'"),
        ('Condition = "faulty"', "Condition = []", "[[rules]]", "is empty"),
        ("when.Condition", "when.State", "[[rules]]", "Unknown step 'State'"),
        ('verdict = "refuse"', 'verdict = "no"', '[[rules]]\nverdict = "no"', "rule 4.*Unknown verdict 'no'"),
        ('[[rules]]\nverdict = "refuse"', "", "[[rules]]", "no verdict for Condition = u.*Timing = late"),
        ('when.Condition = "faulty"', "", "[[rules]]\nwhen = {", "rule 2.*earlier rules take all"),
        ("neighbour {}", "neighbour", "asides", "must each hold one"),
        ('verdict = "refuse"', 'verdict = "refuse"\n[aliases]\nno = "nay"', "[aliases]", "Unknown label or verdict"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, old, new, line, message):
    text = EXAMPLE.read_text().replace(old, new)
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        read_protocol(tmp_path / "p.toml")
    number = text[: text.index(f"\n{line}")].count("\n") + 2
    assert re.search(rf"p\.toml.*line {number}\b", str(caught.value))


def test_a_file_saved_on_windows_is_the_same_protocol(tmp_path):
    (tmp_path / "p.toml").write_text(EXAMPLE.read_text(), "utf-8-sig", newline="\r\n")
    assert read_protocol(tmp_path / "p.toml") == PROTOCOLS["refund"]


def test_the_manuals_protocol_loads(tmp_path):
    (tmp_path / "p.toml").write_text(
        re.findall(r"```toml\n(.*?)```", (ROOT / "docs/catalogues/tasks.md").read_text(), re.S)[0]
    )
    assert read_protocol(tmp_path / "p.toml").decide(["used", "late"]) == "refuse"
